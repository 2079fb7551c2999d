"""`provision` as one rank of mpirun or srun."""

from __future__ import annotations

import contextlib
import os
from functools import partial

from ..launch.agent.launchers import launcher_in
from ..launch.ranks.broadcast import launcher_broadcast
from ..launch.ranks.detect import LauncherRank
from ..launch.ranks.meeting import meet
from ..launch.ranks.origin import job_key, launcher_process, pmi_socket, unserved_rank
from ..request import Request
from ..sessions.discover import Situation, discover
from ..sessions.rank_job import RankJob
from ..sessions.ranks import Agreement
from ..sessions.start import plan_for
from ..topology.errors import InputError, ProvisionError
from .output import tell
from .run import Style, announce, explain_plan, run_alone, see_through, tell_wait


def run_if_rank(
    request: Request,
    style: Style,
    dry_run: bool = False,
    detach: bool = False,
    discovered: Situation | None = None,
) -> int | None:
    """The exit code, or None if this process is to run as it would with no launcher around it."""
    rank, launch = unserved_rank(os.environ), request.launch
    if rank is None:
        return None
    outlives_ranks = detach or (launch.command is None and not dry_run)
    if rank.size == 1:
        # A lone task, such as a script under `srun -n 1`, is a PE only if it could be nothing else.
        if (
            outlives_ranks
            or launch.nproc
            or launch.container
            or launcher_in(launch.command or (), launch.launcher)
        ):
            return None
        discovered = discovered or discover(request)
        if discovered.need.count > 1:
            return None if dry_run else run_alone(discovered, style)
    elif outlives_ranks:
        raise InputError(
            f"{'--detach' if detach else 'holding GPUs with no command'} does not suit the {rank.size} ranks of a "
            "launcher, whose job ends when they do; give a command and no --detach, or add --launcher none"
        )
    return _run_rank(request, rank, style, dry_run, discovered)


def _run_rank(
    request: Request, rank: LauncherRank, style: Style, dry_run: bool, discovered: Situation | None
) -> int:
    has_descriptor = rank.channel in ("pmi", "pmi2")
    if has_descriptor:
        pmi_socket(os.environ).close()
    with launcher_broadcast(rank) as broadcast:
        meeting = meet(rank, job_key(rank, os.environ), broadcast, {**os.environ, **request.launch.env})
        with contextlib.closing(meeting):
            agreement = Agreement(request, rank, meeting, lambda error: tell(f"error: {error}"), discovered)
            try:
                if dry_run:
                    if grant := agreement.preview():
                        plan = plan_for(grant.situation, grant.claim, grant.choice)
                        explain_plan(grant.situation, plan, grant.choice, style)
                    return 0
                session = agreement.open(partial(tell_wait, style=style), partial(announce, style=style))
            except ProvisionError as error:
                return error.exit_code  # one rank has said why
            job = partial(RankJob, meeting=meeting, rank=rank.rank, launcher=launcher_process(rank))
            try:
                return see_through(session, ("PMI_FD",) if has_descriptor else (), job)
            except ProvisionError as error:
                meeting.report_failure(error.exit_code)
                raise
            finally:
                agreement.remove_container()
