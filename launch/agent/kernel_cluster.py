"""Span the kernels of a Backend.AI cluster session, through the image's own mpirun and the session's SSH."""

from __future__ import annotations

import os
import re
import subprocess
from typing import Mapping, Sequence

from .job import StartError
from .kernel_plan import COMMAND, CONFIG_FOLDER, PROGRAM
from .spawn import find_program

AS_RANK = "--as-rank"
_HOST = re.compile(r"([A-Za-z][\w.-]*?)([0-9]*)")
# These describe one kernel or one login, and would be wrong in another.
_NOT_FORWARDED = re.compile(
    r"(BACKENDAI|NVIDIA|GPU|SSH|PMIX?|BASH_FUNC)_.*|HOSTNAME|N_GPUS|TF_GPU_MEMORY_ALLOC|PWD|OLDPWD|SHLVL|_"
)
# Rank, size and local size.
_RANK_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
)


def session_variables() -> dict[str, str]:
    """What the agent set for this kernel, which a login over SSH may lack."""
    try:
        with open(os.path.join(CONFIG_FOLDER, "environ.txt"), errors="surrogateescape") as file:
            pairs = [line.rstrip("\n").partition("=") for line in file]
    except OSError:
        return {}
    return {name: value for name, _, value in pairs if name.startswith("BACKENDAI_")}


def cluster_hosts(environ: Mapping[str, str]) -> list[str]:
    """The main kernel first. The manager lists them in no set order."""
    listed = environ.get("BACKENDAI_CLUSTER_HOSTS", "")
    keyed = {}
    for name in listed.replace(",", " ").split():
        parts = _HOST.fullmatch(name)
        if not parts:
            raise StartError(f"BACKENDAI_CLUSTER_HOSTS={listed!r} is not a list such as main1,sub1", 2)
        keyed[name] = (parts[1] != "main", parts[1], int(parts[2] or 0))
    return sorted(keyed, key=keyed.__getitem__)


def rank_in_job(environ: Mapping[str, str]) -> tuple[int, int, int] | None:
    """Rank, size and local size, in a process that an mpirun started."""
    for names in _RANK_VARIABLES:
        if all(environ.get(name, "").isdecimal() for name in names):
            rank, size, local_size = (int(environ[name]) for name in names)
            return rank, size, local_size
    return None


def mpirun_command(
    command: Sequence[str], hosts: Sequence[str], pes_each: int, environ: Mapping[str, str]
) -> list[str]:
    mpirun, is_open_mpi = _find_mpirun(environ)
    slots = ",".join(f"{host}:{pes_each}" for host in hosts)
    names = sorted(name for name in environ if name.isidentifier() and not _NOT_FORWARDED.fullmatch(name))
    if is_open_mpi:
        # Each PE binds itself. Only the first kernel need be able to log in to the others.
        options = ["--host", slots, "--map-by", "slot", "--bind-to", "none"]
        options += ["--mca", "plm_rsh_no_tree_spawn", "1"]
        options += ["--allow-run-as-root"] if os.geteuid() == 0 else []
        options += [word for name in names for word in ("-x", name)]
    else:
        options = ["-hosts", slots, "-genvlist", ",".join(names)]
    # As one word, since mpirun would take a `:` among the arguments for its own.
    return [mpirun, *options, "-np", str(len(hosts) * pes_each), PROGRAM, AS_RANK, _packed(command)]


def _packed(command: Sequence[str]) -> str:
    return b"\0".join(map(os.fsencode, command)).hex()


def unpacked(word: str) -> list[str]:
    return [os.fsdecode(part) for part in bytes.fromhex(word).split(b"\0")]


def _find_mpirun(environ: Mapping[str, str]) -> tuple[str, bool]:
    for name in ("mpirun", "mpiexec", "nvshmrun"):
        try:
            path = find_program(name, environ)
            answer = subprocess.run(
                [path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, env=environ
            )
        except (StartError, OSError):
            continue
        if re.search(rb"Open ?(MPI|RTE)", answer.stdout):
            return path, True
        if re.search(rb"HYDRA|Intel\(R\) MPI", answer.stdout):
            return path, False
    raise StartError(
        "this session has several kernels, and spanning them takes the mpirun of Open MPI or MPICH, which is "
        f"not on the PATH; add one to the image, or use `{COMMAND} --local` for this kernel alone",
        125,
    )
