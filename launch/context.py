"""Everything about this host and this caller that planning needs, read once so that planning does no I/O."""

from __future__ import annotations

import glob
import os
import pwd
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..topology.errors import (
    CommandNotExecutableError,
    CommandNotFoundError,
    InputError,
    ProvisionError,
    UnavailableError,
)
from ..topology.sources.sysfs import host_root
from .agent.adapt import Adaptation, adapt
from .agent.job import Job, Process, StartError
from .agent.launchers import Launcher, launcher_in, launcher_in_script
from .agent.spawn import find_program
from .chosen import still_as_chosen
from .options import LaunchOptions

if TYPE_CHECKING:
    from .ranks.detect import LauncherRank
    from .ranks.world import World

_LAUNCHERS_MARKS = ("OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID", "SLURM_STEP_ID")
IMEX_CHANNELS = "/dev/nvidia-caps-imex-channels"
_DEVICE_PATTERNS = ("/dev/infiniband/*", "/dev/gdrdrv", f"{IMEX_CHANNELS}/*")


@dataclass(frozen=True)
class Context:
    environ: Mapping[str, str]
    cwd: str | None  # None if it has been deleted
    cpus: frozenset[int]  # that this process may use
    numa_nodes: frozenset[int]
    uid: int
    gid: int
    groups: tuple[int, ...]
    user: str
    devices: tuple[str, ...]  # RDMA, GDRCopy and IMEX device files
    mps: bool
    installed: Adaptation  # what the host's software needs; empty for a container, whose agent finds out
    launcher: Launcher | None = None  # that the command names
    channel: str | None = None  # of a launcher around us, if the command is to use it
    world: World | None = None  # once this process and the launcher's other ranks have agreed

    @property
    def is_pe(self) -> bool:
        """Whether the command is one PE of a launcher's job."""
        return self.world is not None and self.launcher is None


def under_launcher(options: LaunchOptions) -> bool:
    """A quick first look, which spares a plain launch the modules that know more."""
    return options.launcher != "none" and any(name in os.environ for name in _LAUNCHERS_MARKS)


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def discover_context(options: LaunchOptions, gpu_count: int) -> Context:
    """Refuses a command that cannot be started, so that nobody waits for GPUs to learn that."""
    try:
        cwd = os.getcwd()
    except OSError:
        cwd = None
    root = str(host_root()).rstrip("/")
    devices = [path for pattern in _DEVICE_PATTERNS for path in glob.glob(glob.escape(root) + pattern)]
    mps_folder = {**os.environ, **options.env}.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    launcher = _checked_launcher(options)
    rank = None
    if under_launcher(options) and options.command is not None and not (launcher or options.nproc):
        from .ranks.detect import detect_rank

        rank = detect_rank(os.environ)
        one_task_a_host = rank and rank.size > 1 and rank.local_size == 1
        scripted = _scripts_launcher(options) if one_task_a_host else None
        if scripted and scripted.kind == "torchrun":
            launcher, rank = scripted, None
    # A process that is alone is PE 0 of 1 without help, unless srun's PMI-2 is in the way.
    rank = rank if rank and (rank.size > 1 or rank.channel == "pmi2") else None
    return Context(
        environ=dict(os.environ),
        cwd=cwd,
        cpus=frozenset(os.sched_getaffinity(0)),
        numa_nodes=frozenset(
            int(path.rpartition("node")[2]) for path in glob.glob("/sys/devices/system/node/node*")
        ),
        uid=os.geteuid(),
        gid=os.getegid(),
        groups=tuple(os.getgroups()),
        user=user_name(os.geteuid()),
        devices=tuple(sorted(path.removeprefix(root) for path in devices if not os.path.isdir(path))),
        mps=os.path.exists(os.path.join(mps_folder, "control")),
        installed=Adaptation() if options.container else _inspect_installation(options, gpu_count, rank),
        launcher=launcher,
        channel=rank.channel if rank else None,
    )


def _checked_launcher(options: LaunchOptions) -> Launcher | None:
    launcher = launcher_in(options.command, options.launcher) if options.command is not None else None
    env = {**os.environ, **options.env}
    if launcher:
        from .ranks.commands import check_launcher

        check_launcher(launcher, options, env)
    may_be_in_script = not launcher.words if launcher else options.nvshmem and not options.nproc
    if may_be_in_script and not under_launcher(options) and (scripted := _scripts_launcher(options)):
        from .ranks.commands import check_scripts_launcher

        check_scripts_launcher(scripted, options, env)
    return launcher


def _scripts_launcher(options: LaunchOptions) -> Launcher | None:
    if options.container or options.launcher == "none":
        return None
    return launcher_in_script(options.command or (), {**os.environ, **options.env}, options.workdir)


def _inspect_installation(options: LaunchOptions, gpu_count: int, rank: LauncherRank | None) -> Adaptation:
    if options.workdir and not os.path.isdir(options.workdir):
        raise InputError(f"-w {options.workdir}: there is no such folder")
    pes = options.pe_count(gpu_count)
    job = Job(
        command=options.command or (),
        processes=[Process()] * max(pes, 1),
        env=options.env,
        unset=tuple(still_as_chosen(os.environ)),
        cwd=options.workdir,
        serve_pmi=pes > 0,
        nvshmem=options.nvshmem,
        launcher=options.launcher,
        channel=rank.channel if rank else None,
    )
    outer = None
    if rank and rank.launcher == "openmpi":
        from .ranks.origin import launcher_program

        outer = launcher_program(rank)
    try:
        if job.command:
            find_program(job.command[0], job.environment(os.environ), job.cwd)
        return adapt(job, os.environ, outer)
    except StartError as error:
        raise error_for(error.code, str(error)) from None


def error_for(code: int, message: str) -> ProvisionError:
    """The agent's refusals, which carry only a code, as our own errors."""
    kinds = (InputError, CommandNotExecutableError, CommandNotFoundError)
    return next((kind for kind in kinds if kind.exit_code == code), UnavailableError)(message)
