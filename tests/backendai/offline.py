"""The only safe way to the agent's code: importing it sends requests to a cloud metadata address."""

import os
import socket
import sys
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def agent_python():
    """Of the environment that tests/parts/backendai.mk makes. None if there is none."""
    pinned = (ROOT / "tests/parts/backendai.mk").read_text().partition("BACKENDAI_VERSION ?= ")[2].split()[0]
    folder = ROOT / ".parts" / f"backendai-{os.environ.get('BACKENDAI_VERSION', pinned)}"
    return folder / "bin" / "python" if (folder / ".installed").exists() else None


def without_network(python, module, *arguments):
    """The command that runs a module of this checkout in a network namespace that has only loopback."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *as_root, "--net", str(python), "-m", module, *map(str, arguments)]


def disarm_agent():
    """Call this before importing anything else of `ai.backend`."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("refusing to import the agent outside a network namespace that has only loopback")
    identity = types.ModuleType("ai.backend.common.identity")
    identity.is_containerized = lambda: False
    identity.current_provider = None
    sys.modules[identity.__name__] = identity
    import ai.backend.common

    ai.backend.common.identity = identity
