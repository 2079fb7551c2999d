"""Fit a job to the software that is installed where it runs: on the host, or in the image."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field, replace
from typing import Mapping, Sequence

from . import elf
from .job import Job, StartError
from .library import INSTALL_HINT, Library, find_library, library_settings, programs_in

_OPEN_MPI = ("libmpi.so.40", "libmpi.so.20", "liboshmem.so.40")


@dataclass(frozen=True)
class Adaptation:
    env: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    library: Library | None = None

    def applied_to(self, job: Job) -> Job:
        return replace(job, env={**job.env, **self.env})


def adapt(job: Job, inherited: Mapping[str, str]) -> Adaptation:
    """Raises StartError for a job that would become N worlds of one process."""
    env = job.environment(inherited)
    if job.serve_pmi and len(job.processes) > 1:
        _refuse_open_mpi(job, env)
    if not job.nvshmem:
        return Adaptation()
    library = find_library(job.command, env, job.cwd)
    if library is None:
        return Adaptation(
            warnings=[f"found no NVSHMEM library; unless the job brings its own, {INSTALL_HINT}"]
        )
    return Adaptation(library_settings(library, env), library=library)


def _refuse_open_mpi(job: Job, env: Mapping[str, str]) -> None:
    for program in programs_in(job.command, env, job.cwd):
        if any(name in _OPEN_MPI for name in elf.libraries_of(program, env)):
            count = len(job.processes)
            raise StartError(
                f"{program} is linked to Open MPI, which cannot join the PEs that -n starts: each would be "
                f"rank 0 of 1. Use: mpirun -np {count} provision --nvshmem -- {shlex.join(job.command)}",
                2,
            )
