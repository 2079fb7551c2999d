"""From a chosen set of GPUs to running processes, on the host or in a container."""
