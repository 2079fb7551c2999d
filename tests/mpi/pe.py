"""A PE that bootstraps the real NVSHMEM as nvshmem_init() does, and writes what it sees to a file.

With `env` it leaves NVSHMEM out. With `stay` it then waits for a file named `stop`.
"""

import ctypes
import json
import os
import socket
import sys
import time

NODE_TEAM = 2


def seen_by(nvshmem):
    assert nvshmem.nvshmemx_init_status() >= 1, "NVSHMEM did not bootstrap"
    return {
        "pe": nvshmem.nvshmem_my_pe(),
        "pes": nvshmem.nvshmem_n_pes(),
        "local_pe": nvshmem.nvshmem_team_my_pe(NODE_TEAM),
    }


def report(**found):
    name = f"pe-{os.urandom(6).hex()}"
    found |= {"host": socket.gethostname(), "env": dict(os.environ), "cpus": sorted(os.sched_getaffinity(0))}
    with open("/proc/self/maps") as maps:
        found["libmpi"] = sorted({line.split()[-1] for line in maps if "/libmpi.so" in line})
    with open(name, "w") as file:
        json.dump({**found, "mounts": os.readlink("/proc/self/ns/mnt")}, file)
    os.rename(name, f"{name}.json")


if __name__ == "__main__":
    if "env" in sys.argv:
        report(pe=int(os.environ.get("RANK", 0)))
    else:
        library = ctypes.CDLL("libnvshmem_host.so.3")
        library.nvshmemx_hostlib_init_attr(0, None)
        report(**seen_by(library))
    while "stay" in sys.argv and not os.path.exists("stop"):
        time.sleep(0.05)
