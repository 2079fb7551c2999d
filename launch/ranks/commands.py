"""What a launcher inside the command needs from us, and the forms that cannot work. No I/O but hostfiles."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import socket
from collections.abc import Mapping

from ...topology.errors import InputError
from ...topology.units import counted
from ..agent.launchers import Launcher, option_value
from ..options import LaunchOptions
from .world import World

_HOST_OPTIONS = ("H", "host", "hosts", "hostlist")
_HOSTFILE_OPTIONS = ("hostfile", "machinefile", "default-hostfile", "f")
_COUNT_OPTIONS = ("np", "n", "c")


def check_launcher(launcher: Launcher, options: LaunchOptions, env: Mapping[str, str]) -> None:
    """Refuses a launcher that would start PEs beyond the lease."""
    name = os.path.basename(launcher.words[0]) if launcher.words else launcher.kind
    prefix = "provision --nvshmem --" if options.nvshmem else "provision --"
    if options.nproc:
        raise InputError(
            f"-n would start {name} several times over, and {name} starts the PEs itself; leave out -n "
            "(or add --launcher none, if that is what you want)"
        )
    if launcher.kind == "srun":
        raise InputError(
            f"srun starts its tasks on Slurm's GPUs, not on those leased here; use: srun ... {prefix} PROGRAM"
        )
    if launcher.kind != "torchrun" and (others := _other_hosts(launcher, options.workdir, env)):
        raise InputError(
            f"this form leases GPUs on this host only, but {name} names {', '.join(others[:4])}"
            f"{', ...' if others[4:] else ''}. For several hosts, put provision after the launcher: "
            f"{shlex.quote(name)} ... {prefix} PROGRAM"
        )


def _other_hosts(launcher: Launcher, workdir: str | None, env: Mapping[str, str]) -> list[str]:
    entries = (option_value(launcher, _HOST_OPTIONS) or "").split(",")
    hostfile = option_value(launcher, _HOSTFILE_OPTIONS) or env.get("HYDRA_HOST_FILE")
    path = os.path.join(workdir or "", hostfile or "")
    # A pipe would be emptied by reading it, and the launcher reports a file that cannot be read.
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            entries += [word for line in file for word in line.partition("#")[0].split()[:1]]
    names = dict.fromkeys(re.sub(r"^.*@|:.*$", "", entry) for entry in entries if "$" not in entry)
    return [name for name in names if name and not _is_this_host(name)]


def _is_this_host(name: str) -> bool:
    from .network import interfaces

    short = name.partition(".")[0]
    return short in ("localhost", "127", socket.gethostname().partition(".")[0]) or name in interfaces()


def launcher_warnings(
    launcher: Launcher, gpus: int, env: Mapping[str, str], world: World | None
) -> list[str]:
    """No I/O."""
    if launcher.kind == "torchrun":
        if _spans_hosts(launcher, env) and not world:
            return [
                "this leases GPUs on this host only; run it on each host of --nnodes, "
                "or use: srun --ntasks-per-node=1 provision -- torchrun ..."
            ]
        count = option_value(launcher, ("nproc-per-node",)) or ""
    else:
        if env.get("SLURM_JOB_NUM_NODES", "1") != "1" and not option_value(launcher, _HOST_OPTIONS):
            return [
                "this form prepares this host only, but mpirun may start ranks on the Slurm job's other nodes; "
                "for those, use: mpirun ... provision -- PROGRAM"
            ]
        count = option_value(launcher, _COUNT_OPTIONS) or ""
    if count.isdecimal() and len(count) < 10 and int(count) > gpus:
        return [
            f"the launcher starts {count} PEs on {counted(gpus, 'GPU')}; for one each, use --gpus {count}"
        ]
    return []


def _spans_hosts(torchrun: Launcher, env: Mapping[str, str]) -> bool:
    return (option_value(torchrun, ("nnodes",), env) or "1").rpartition(":")[2] != "1"


def torchrun_defaults(
    torchrun: Launcher, defaults: Mapping[str, str], env: Mapping[str, str], world: World | None
) -> dict[str, str]:
    """`defaults` with what this torchrun needs. It takes any option that it is not given from PET_OPTION."""
    settings = dict(defaults)
    if "--standalone" in torchrun.words:  # it picks a free port itself, and stays on this host
        return settings
    if world:
        settings |= {"PET_NNODES": str(len(world.hosts)), "PET_NODE_RANK": str(world.hosts.index(world.here))}
        settings["PET_MASTER_ADDR"] = env.get("MASTER_ADDR", world.address)
    elif _spans_hosts(torchrun, env):
        # Started by hand on each host, they must agree on a port, and each session has another.
        return {name: value for name, value in settings.items() if not name.endswith("MASTER_PORT")}
    backend, endpoint = (option_value(torchrun, (f"rdzv-{name}",), env) for name in ("backend", "endpoint"))
    if backend == "c10d" and not endpoint:  # every such job would take port 29400
        address = settings.get("PET_MASTER_ADDR", "127.0.0.1")
        host = f"[{address}]" if ":" in address else address
        settings["PET_RDZV_ENDPOINT"] = f"{host}:{settings['PET_MASTER_PORT']}"
        if world:  # torchrun compares the endpoint only with the addresses of its host's name
            settings["PET_RDZV_CONF"] = f"is_host={int(world.here == world.hosts[0])}"
    return settings
