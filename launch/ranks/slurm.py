"""What a Slurm allocation has on this host, and which srun flags cannot work."""

from __future__ import annotations

import re
import socket
import subprocess
from collections.abc import Mapping, Sequence
from itertools import combinations

from ...topology.errors import InputError, ProvisionError, UnavailableError
from ...topology.model import Machine
from ...topology.selection import Selection, name_gpus, select_gpus
from ...topology.units import parse_ranges
from .detect import LauncherRank

_SCONTROL_TIME = 30


def _scontrol(*words: str) -> str:
    """Empty where Slurm cannot be asked, as in a container."""
    try:
        done = subprocess.run(
            ["scontrol", *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SCONTROL_TIME,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout


def node_field(node: str, name: str) -> str | None:
    found = re.search(rf"\b{name}=(\S+)", _scontrol("show", "node", "--", node))
    return found[1] if found else None


def first_node(nodes: str) -> str:
    """Of a list such as `rack[1-2]-gpu[08-11],spare`."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def allocated_gpus(environ: Mapping[str, str], present: Sequence[int]) -> str | None:
    """As CUDA_VISIBLE_DEVICES would list them, or None where Slurm does not hand out GPUs."""
    if "CUDA_VISIBLE_DEVICES" in environ:
        return environ["CUDA_VISIBLE_DEVICES"]
    listed = environ.get("SLURM_STEP_GPUS") or environ.get("SLURM_JOB_GPUS")
    count = str(listed.count(",") + 1) if listed else environ.get("SLURM_GPUS_ON_NODE")
    # Where a cgroup hides the other GPUs, the job's own are numbered afresh.
    if count == str(len(present)):
        return ",".join(map(str, present))
    return listed or _ask_for_gpus(environ, count is not None)


def _ask_for_gpus(environ: Mapping[str, str], has_some: bool) -> str | None:
    """The shell of salloc and the tasks of `srun --gpu-bind=none` are not told."""
    job = environ["SLURM_JOB_ID"]
    node = environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    details = _scontrol("--details", "show", "job", "--", job)
    if not details and has_some:
        raise UnavailableError(
            f"Slurm does not say which GPUs job {job} has here, and scontrol does not answer; "
            "leave out --gpu-bind=none"
        )
    if not details:
        return None
    for nodes, resources in re.findall(r"\bNodes=(\S+) .*\bGRES=(\S*)", details):
        if node == nodes or node in _scontrol("show", "hostnames", nodes).split():
            indices = re.findall(r"\bgpu\b[^(]*\(IDX:([0-9,-]+)\)", resources)
            if indices:
                return ",".join(map(str, parse_ranges(",".join(indices))))
            if "gpu" not in (node_field(node, "Gres") or ""):
                return None
            raise UnavailableError(
                f"Slurm job {job} has no GPU on {node}; ask Slurm for some, as with --gpus-per-node=4"
            )
    raise UnavailableError(
        f"this shell belongs to Slurm job {job}, which has nothing on {node}; "
        "run on the job's nodes with: srun provision ..."
    )


def check_bootstrap(rank: LauncherRank) -> None:
    """For tasks that are themselves the PEs of an NVSHMEM job."""
    if rank.launcher == "srun" and rank.channel == "none" and rank.size > 1:
        raise InputError(
            f"srun gave these {rank.size} tasks no PMI (--mpi=none), so each would be PE 0 of 1; use: "
            "srun --mpi=pmi2, or srun --mpi=pmix for a program linked to Open MPI"
        )


def check_peers_visible(rank: LauncherRank, environ: Mapping[str, str], views: Sequence[str | None]) -> None:
    """`views` has each local task's CUDA_VISIBLE_DEVICES; under a cgroup they are alike even if bound."""
    seen = len((views[0] or "").split(","))
    on_node = environ.get("SLURM_GPUS_ON_NODE", "")
    total = int(on_node) if on_node.isdecimal() else 0
    bindings = [environ.get(name, "") for name in ("SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_GPU_BIND")]
    per_task = any("per_task" in binding or "single" in binding for binding in bindings)
    if len(views) > 1 and views[0] is not None and (len(set(views)) > 1 or per_task or seen < total):
        raise InputError(
            "srun shows each task only its own GPUs (--gpus-per-task or --gpu-bind), which hides the peers that "
            f"it must reach; leave those flags out and use: srun --ntasks-per-node={rank.local_size} "
            f"--gpus-per-node={total if total > seen else seen * rank.local_size}"
        )


def link_warnings(machine: Machine, chosen: Selection, pattern: str, others_hidden: bool) -> list[str]:
    """Slurm grants GPUs with no link between them and says nothing. No I/O."""
    gpus = sorted(chosen.gpus)
    if len(gpus) < 2 or chosen.weakest_link is None:
        return []
    advice = (
        "Slurm chooses better with the lines that `provision topo --gres-conf` writes, or ask for whole nodes"
    )
    found = f"Slurm's {name_gpus(gpus)} are poorly linked: the weakest link is {chosen.weakest_link}"
    if others_hidden and len(gpus) == len(machine.gpus):
        uneven = len({bool(machine.link(a, b).nvlinks) for a, b in combinations(gpus, 2)}) > 1
        poor = chosen.weakest_link == "SYS" or (uneven and not chosen.weakest_link.startswith("NV"))
        return [f"{found}. {advice}"] if poor else []
    try:
        best = select_gpus(machine, len(gpus), pattern=pattern)
    except ProvisionError:
        return []
    both_nvlink = all((each.weakest_link or "").startswith("NV") for each in (best, chosen))
    if both_nvlink or best.weakest_link == chosen.weakest_link:
        return []
    return [f"{found}, where {name_gpus(best.gpus)} have {best.weakest_link}. {advice}"]
