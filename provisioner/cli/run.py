"""The main job: from options to a running command, a background job, a held session or a dry run."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import click

from ..choose import Choice, idle
from ..launch.agent.linux import descriptors
from ..launch.chosen import still_as_chosen
from ..launch.container import terminal
from ..launch.context import under_launcher
from ..launch.plan import Plan
from ..leases.claim import HOLD, JOB
from ..request import parse_request
from ..sessions.discover import Situation, discover
from ..sessions.ending import read_end, write_end
from ..sessions.lease import Waiting
from ..sessions.logout import kills_at_logout
from ..sessions.lookup import find_session
from ..sessions.private import own_private_folder, writing
from ..sessions.records import SessionFolder
from ..sessions.running import RunningJob, Streams
from ..sessions.signals import signals_held
from ..sessions.start import (
    OpenSession,
    Runner,
    check_engine,
    hold,
    open_session,
    preview,
    record_of,
    start_job,
)
from ..topology.errors import InputError, ProvisionError
from . import report
from .output import print_json, tell


@dataclass(frozen=True)
class Style:
    quiet: bool = False
    as_json: bool = False


def run(values: Mapping[str, Any], command: Sequence[str] | None) -> int:
    # Between a session's mpirun and its PEs, leaving out --nvshmem would take their bootstrap away.
    in_nvshmem_job = "NVSHMEM_BOOTSTRAP" in still_as_chosen(os.environ)
    request = parse_request({**values, "nvshmem": values["nvshmem"] or in_nvshmem_job}, command)
    style = Style(values["quiet"], values["as_json"])
    if command is None and not values["dry_run"]:
        if request.launch.nproc:
            raise InputError(
                "-n starts a command, and none is given; add -- COMMAND, or use -n with `provision exec`"
            )
        if values["detach"]:
            raise InputError("--detach runs a command, and none is given; a held session needs no --detach")
    if under_launcher(request.launch):
        from .rank import run_if_rank

        code = run_if_rank(request, style, values["dry_run"], values["detach"])
        if code is not None:
            return code
    situation = discover(request)
    if values["dry_run"]:
        explain_plan(situation, *preview(situation), style)
        return 0
    if command is None:
        return _hold(situation, style)
    return run_detached(situation, style) if values["detach"] else run_alone(situation, style)


def explain_plan(situation: Situation, plan: Plan, choice: Choice, style: Style) -> None:
    from ..topology.explain import explain

    free = [index for index in choice.free if index in situation.need.pool]
    explanation = explain(
        idle(situation.machine), choice.selection, free=free, pattern=situation.need.pattern
    )
    if style.as_json:
        print_json({**plan.to_document(), "explanation": explanation})
    else:
        print("\n".join(report.dry_run_lines(plan, situation.machine, explanation)))
    _warn(plan, style)


def _hold(situation: Situation, style: Style) -> int:
    if situation.enclosing:
        raise InputError(
            f"this shell is inside session {situation.enclosing.session}, whose GPUs are held already; "
            "for another session, unset PROVISION_SESSION and CUDA_VISIBLE_DEVICES"
        )
    session = open_session(situation, HOLD, lambda waiting: tell_wait(waiting, style))
    hold(session)
    _warn(session.plan, style)
    document = _document(situation, session.plan.id)
    if style.as_json:
        print_json(document)
    elif style.quiet:
        print(document["id"])
    else:
        print("\n".join([*report.session_lines(document), "", *report.usage_lines(document)]))
    return 0


def run_attached(situation: Situation, style: Style) -> int:
    """For a situation that is known already, as that of `exec` is."""
    if under_launcher(situation.request.launch):
        from .rank import run_if_rank

        code = run_if_rank(situation.request, style, discovered=situation)
        if code is not None:
            return code
    return run_alone(situation, style)


def run_alone(situation: Situation, style: Style) -> int:
    session = open_session(situation, JOB, lambda waiting: tell_wait(waiting, style))
    announce(session, style)
    return see_through(session)


def see_through(session: OpenSession, channels: tuple[str, ...] = (), runner: Runner = RunningJob) -> int:
    """Start the job and stand in for it."""
    with terminal.restored() if session.plan.container else contextlib.nullcontext(), signals_held():
        outcome = start_job(session, Streams(), channels, runner).wait_relaying_signals()
    if outcome.interrupted and outcome.code == 128 + signal.SIGINT:
        raise click.Abort
    return outcome.code


def announce(session: OpenSession, style: Style) -> None:
    plan = session.plan
    if style.as_json:
        print_json(plan.to_document(), sys.stderr)
    elif not style.quiet:
        world = session.situation.context.world
        where = f" on {world.here.name}" if world and len(world.hosts) > 1 else ""
        heading = f"session {plan.id}{where}: {report.headline(plan, session.situation.machine)}"
        tell("\n  ".join([heading, *report.summary_lines(plan)]))
        _warn(plan, style)


def run_detached(situation: Situation, style: Style) -> int:
    """A job that has to queue does so in the background too."""
    if situation.request.launch.container and not situation.container:
        check_engine(situation, thoroughly=True)
    queued: SessionFolder | None = None

    def on_wait(waiting: Waiting) -> None:
        nonlocal queued
        tell_wait(waiting, style)
        if queued is None:
            queued = SessionFolder.of(own_private_folder(situation.state.path), waiting.session)
            queued.write(record_of(situation, JOB))
            _carry_on_in_background(situation, queued, style)

    try:
        session = open_session(situation, JOB, on_wait)
        announce(session, replace(style, as_json=False, quiet=style.quiet or queued is not None))
        with _background_streams(session.folder) as streams:
            start_job(session, streams)
    except ProvisionError as error:
        if queued and not read_end(queued.path):
            write_end(queued.path, "refused", error.exit_code)
        raise
    if queued is None:
        _print_detached(situation, session.plan.id, style)
    return 0


@contextlib.contextmanager
def _background_streams(folder: SessionFolder) -> Iterator[Streams]:
    with writing(folder.path):
        log = folder.log.open("ab")
    with log, open(os.devnull, "rb") as nothing:
        yield Streams({0: nothing.fileno(), 1: log.fileno(), 2: log.fileno()}, detached=True)


def _carry_on_in_background(situation: Situation, folder: SessionFolder, style: Style) -> None:
    """Returns only in the child, which shares the parent's ticket."""
    with _background_streams(folder) as streams:
        _print_detached(situation, folder.path.name, style)
        sys.stdout.flush()
        # The parent waits until the child has left the terminal's session, which may end with the parent.
        left, leaving = os.pipe()
        if os.fork():
            os.close(leaving)
            os.read(left, 1)
            os._exit(0)
        os.setsid()
        for theirs, ours in streams.redirect.items():
            os.dup2(ours, theirs)
        for fd in (left, leaving, *descriptors(inheritable=True)):
            os.close(fd)


def _print_detached(situation: Situation, session: str, style: Style) -> None:
    if style.as_json:
        print_json(_document(situation, session))
        return
    print(session, flush=True)
    if not style.quiet:
        tell(f"in the background; follow it with: provision logs -f {session}")
        if kills_at_logout():
            tell(
                "warning: this system kills your processes at logout; to keep the job, run: loginctl enable-linger"
            )


def _document(situation: Situation, session: str) -> dict[str, Any]:
    from ..sessions.status import session_status

    return session_status(find_session(situation.state, session), situation.machine)


def tell_wait(waiting: Waiting, style: Style) -> None:
    if not style.quiet:
        tell(f"session {waiting.session} waits, number {waiting.place} in the queue: {waiting.reason}")


def _warn(plan: Plan, style: Style) -> None:
    for warning in () if style.quiet else plan.warnings:
        tell(f"warning: {warning}")
