"""The tests' side of an agent process."""

import contextlib
import json
import os
import signal
import socket
from pathlib import Path

from tests.support.command import eventually, is_alive

GIB = 1 << 30


class AgentError(Exception):
    pass


class Agent:
    """Has the methods of `real_agent.Host`."""

    def __init__(self, server, folder, env):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(server)
        self._replies = self._socket.makefile()
        self.pid = self._ask({"env": {**env, "HOME": str(folder)}, "log": str(folder / "log")})

    def __getattr__(self, method):
        return lambda *arguments, **options: self._ask([method, arguments, options])

    def _ask(self, message):
        self._socket.sendall(json.dumps(message, default=str).encode() + b"\n")
        reply = json.loads(self._replies.readline())
        if "error" in reply:
            print(reply["trace"])
            raise AgentError(reply["error"])
        return reply["result"]

    def log(self):
        return (self.folder / "log").read_text()

    def gpus(self, count, **options):
        return list(map(int, self.allocate({"cuda.device": count}, **options)["cuda"]["cuda.device"]))

    def memory(self, gib):
        """GiB by GPU."""
        amounts = self.allocate({"cuda.mem": gib * GIB})["cuda"]["cuda.mem"]
        return {int(device): amount / GIB for device, amount in amounts.items()}

    def offered(self):
        return self.plugin("available_slots")

    def end(self, kernel):
        self.destroy(kernel["id"], kernel["container"])

    def kill(self):
        if self._socket.fileno() >= 0:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            eventually(lambda: not is_alive(self.pid), "the agent's end")
            self._replies.close()
            self._socket.close()


def resources_of(kernel):
    lines = Path(kernel["config"], "resource.txt").read_text().splitlines()
    return dict(line.split("=", 1) for line in lines)
