"""What a job's container must be, before anything is known of the engine or the image. No I/O."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..agent.job import Job, Process
from .options import ContainerOptions

if TYPE_CHECKING:
    from ..context import Context
    from ..options import LaunchOptions

SESSION_LABEL = "provision.session"
UID_LABEL = "provision.uid"
# Tells a launcher's ranks, which never ask the engine, what the image adds to their commands.
PROGRAM_LABEL = "provision.program"
# Mounting one of these would hide the image's own files, or share what must be private.
_SYSTEM_FOLDER = re.compile(
    r"/(tmp|var(/tmp|/lib|/log)?|opt|home|run|mnt|srv|usr(/local)?(/share|/src)?)?"
    r"|/(s?bin|boot|dev|etc|lib|lib64|proc|sys|usr(/local)?/(s?bin|lib|lib64|cuda))(/.*)?"
)


@dataclass(frozen=True)
class ContainerSpec:
    session: str
    options: ContainerOptions
    uuids: Sequence[str]  # empty on a simulated machine
    job: Job
    serves: bool  # its main process is the agent, which the host sends jobs to
    cpus: Sequence[int]
    numa: Sequence[int]
    uid: int
    gid: int
    groups: Sequence[int]
    user: str
    shared_folders: Sequence[str]  # mounted at the same path
    workdir: str | None
    devices: Sequence[str]
    warnings: Sequence[str] = ()
    for_ranks: bool = False  # a launcher's ranks enter it, each with its own command

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> ContainerSpec:
        parts = {
            "options": ContainerOptions(**document["options"]),
            "job": Job.from_document(document["job"]),
        }
        return cls(**{**document, **parts})

    def user_mounts(self, path: str) -> bool:
        """Whether a -v option supplies this path."""
        return any(is_within(path, volume.split(":")[1]) for volume in self.options.volumes)


def is_within(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


def _supplies(volume: str, folder: str) -> bool:
    """A mount of ours on top would hide this one, or make writable what it gave as read-only."""
    source, target = volume.split(":")[:2]
    return target == folder or (source == target and is_within(folder, target))


def plan_container(
    session: str,
    uuids: Sequence[str],
    job: Job,
    options: LaunchOptions,
    context: Context,
    others: Sequence[Process] = (),
) -> ContainerSpec:
    """`others` are further processes that will enter it."""
    assert options.container
    targets = [volume.split(":")[1] for volume in options.container.volumes]
    warnings = []
    cwd = context.cwd
    if cwd and _SYSTEM_FOLDER.fullmatch(cwd):
        warnings.append(
            f"the current folder, {cwd}, is a system folder and is not mounted; use -v for your files"
        )
        cwd = None
    if "/tmp" in targets and job.nvshmem:
        warnings.append(
            "NVSHMEM names its sockets in /tmp by process id, so containers that share /tmp can clash"
        )
    shared = [cwd] if cwd and not any(_supplies(volume, cwd) for volume in options.container.volumes) else []
    pmix_folder = os.path.normpath(context.environ.get("PMIX_SERVER_TMPDIR") or "/")
    if job.channel == "pmix" and not _SYSTEM_FOLDER.fullmatch(pmix_folder):
        shared.append(pmix_folder)
    return ContainerSpec(
        session=session,
        options=options.container,
        uuids=uuids,
        job=job,
        serves=options.command is None or job.serve_pmi or context.is_pe,
        cpus=sorted({cpu for process in (*job.processes, *others) for cpu in process.cpus} & context.cpus),
        numa=sorted(
            {node for process in (*job.processes, *others) for node in process.numa} & context.numa_nodes
        ),
        uid=context.uid,
        gid=context.gid,
        groups=[group for group in context.groups if group != context.gid],
        user=context.user,
        shared_folders=shared,
        workdir=os.path.normpath(os.path.join(cwd or "/", options.workdir)) if options.workdir else cwd,
        devices=context.devices if uuids else (),
        warnings=warnings,
        for_ranks=context.is_pe,
    )
