"""Imports the agent once, which takes seconds, then forks an agent process for each connection.

A connection sends its environment, then calls to a `real_agent.Host`, a line of JSON each.
"""

import asyncio
import ctypes
import json
import logging
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Mapping
from decimal import Decimal

import attrs

from tests.backendai.real_agent import Host, load_plugin_code


def plain(value):
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        return [plain(each) for each in (sorted(value) if isinstance(value, frozenset) else value)]
    if isinstance(value, bool) or value is None:
        return value
    if isinstance(value, (int, Decimal)):
        return int(value) if value == int(value) else float(value)
    if attrs.has(type(value)):
        return plain(attrs.asdict(value, recurse=False))
    return plain(vars(value)) if hasattr(value, "hw_location") else str(value)


async def answer(connection):
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=1 << 22)
    setting = json.loads(await reader.readline())
    os.environ.clear()
    os.environ.update(setting["env"])
    os.chdir(os.environ["HOME"])
    logging.basicConfig(filename=setting["log"], level=logging.INFO, force=True)
    if "FAKE_NVML" in os.environ:  # the loader has read its path already
        ctypes.CDLL(os.environ["LD_LIBRARY_PATH"].split(":")[0] + "/libnvidia-ml.so.1")
    host, reply = Host(), {"result": os.getpid()}
    while True:
        writer.write(json.dumps(reply).encode() + b"\n")
        if not (line := await reader.readline()):
            return
        method, arguments, options = json.loads(line)
        try:
            reply = {"result": plain(await getattr(host, method)(*arguments, **options))}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}


def main():
    load_plugin_code()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=int(sys.argv[1]))
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                asyncio.run(answer(connection))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        connection.close()


if __name__ == "__main__":
    main()
