"""Jobs in a Docker or Podman container. Only `engine` and the modules that use it import aiodocker."""
