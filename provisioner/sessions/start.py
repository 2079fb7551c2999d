"""The plan and launch stages, for a lease in hand."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..choose import Choice, choose, idle
from ..doctor.preflight import preflight
from ..launch.agent.linux import boot_time
from ..launch.container.address import find_engine
from ..launch.container.task import ContainerTask, read_settings, write_settings
from ..launch.environment import user_settings
from ..launch.plan import Plan, make_plan, ranks_here
from ..leases.acquire import prolong
from ..leases.claim import CONTAINER, HOLD, JOB, PROCESS, UNTIL_REBOOT, Claim
from ..leases.folder import Held
from ..topology.errors import ProvisionError
from ..topology.selection import Selection, select_gpus
from ..topology.sources.saved import to_document
from .containers import ContainerNote, container_folder, new_container_folder, sweep
from .discover import Situation
from .lease import Lease, Waiting, new_session_id, propose, take_lease
from .private import find_private_folder, own_private_folder, writing
from .records import Record, SessionFolder, prune
from .running import Orders, RunningJob, Streams

Runner = Callable[[Orders, Held, Streams], RunningJob]

DEFAULT_HOLD = 8 * 3600.0
# Until its session is held, a new container only needs to outlast its own start.
_PROVISIONAL_LIFE = 24 * 3600.0


@dataclass(frozen=True)
class OpenSession:
    """Leased, planned and recorded, with nothing started yet."""

    situation: Situation
    held: Held
    plan: Plan
    private: Path

    @property
    def folder(self) -> SessionFolder:
        return SessionFolder.of(self.private, self.plan.id)


def plan_for(situation: Situation, claim: Claim, choice: Choice) -> Plan:
    launch = situation.request.launch
    slurms_choice = situation.from_slurm and not situation.request.demand.gpu_ids
    selection = _best_first(situation, choice.selection) if slurms_choice else choice.selection
    plan = make_plan(claim.session, claim.port or 0, situation.machine, selection, launch, situation.context)
    warnings = [*situation.warnings, *plan.warnings, *preflight(situation, plan)]
    if slurms_choice:
        from ..launch.ranks.slurm import link_warnings

        warnings += link_warnings(
            idle(situation.machine), choice.selection, situation.need.pattern, situation.others_hidden
        )
    return replace(plan, warnings=tuple(warnings))


def _best_first(situation: Situation, granted: Selection) -> Selection:
    """Where Slurm has granted more GPUs than there are PEs, the PEs get the best-linked of them."""
    pes = len(ranks_here(situation.request.launch, situation.context, len(granted.gpus)))
    if not 1 < pes < len(granted.gpus):
        return granted
    best = select_gpus(idle(situation.machine), pes, free=granted.gpus, pattern=situation.need.pattern).gpus
    return replace(granted, gpus=(*best, *(index for index in granted.gpus if index not in best)))


def preview(situation: Situation) -> tuple[Plan, Choice]:
    """What would be started now, with nothing leased or written."""
    claim, choice = propose(situation, situation.machine, situation.state.scan(), new_session_id(), JOB)
    return plan_for(situation, claim, choice), choice


def plan_of_session(situation: Situation) -> Plan:
    """For work that the user starts in a session, and that has no claim of its own."""
    assert situation.enclosing
    return plan_for(situation, situation.enclosing, choose(idle(situation.machine), situation.need, []))


def open_session(
    situation: Situation, kind: str, on_wait: Callable[[Waiting], None] | None = None
) -> OpenSession:
    prepare_lease(situation, kind)
    return settle(situation, take_lease(situation, kind, on_wait))


def prepare_lease(situation: Situation, kind: str) -> None:
    request = situation.request
    if request.launch.container and not situation.container:
        check_engine(situation, thoroughly=request.wait is not None or kind in (HOLD, PROCESS))
    if private := find_private_folder(situation.state.path, os.geteuid()):
        sweep(situation.state, private)


def settle(situation: Situation, lease: Lease) -> OpenSession:
    """Plan and record a new lease, or give it up if that fails."""
    with withdrawn_on_failure(lease.held):
        private = own_private_folder(situation.state.path)
        session = OpenSession(
            situation, lease.held, plan_for(situation, lease.held.claim, lease.choice), private
        )
        if not situation.enclosing:
            state = situation.state.scan()
            prune(private, {claim.session for claim in (*state.claims, *state.tickets, *state.stalled)})
            session.folder.write(record_of(situation, lease.held.claim.kind, session.plan))
        return session


@contextlib.contextmanager
def withdrawn_on_failure(held: Held) -> Iterator[None]:
    try:
        yield
    except BaseException:
        held.withdraw()
        raise


def check_engine(situation: Situation, thoroughly: bool) -> None:
    engine, container = find_engine(), situation.request.launch.container
    if thoroughly and container:
        from ..launch.container.engine import run_blocking
        from ..launch.container.images import fetch_ahead

        run_blocking(fetch_ahead(engine, container.image, not situation.machine.simulated))


def record_of(situation: Situation, kind: str, plan: Plan | None = None) -> Record:
    launch, machine = situation.request.launch, situation.machine
    # Later commands come from other shells, so the tuning that this one inherited is kept with -e.
    inherited = user_settings(launch, situation.context)
    tuning = {name: value for name, value in inherited.items() if name.startswith(("NVSHMEM_", "NCCL_"))}
    workdir = launch.workdir and not launch.container and os.path.abspath(launch.workdir)
    return Record(
        kind=kind,
        name=situation.request.name,
        created=time.time(),
        options=replace(launch, env={**tuning, **launch.env}, workdir=workdir or launch.workdir),
        plan=plan.to_document() if plan else None,
        topology={**to_document(machine), "source": machine.source} if machine.simulated else None,
    )


def start_job(
    session: OpenSession, streams: Streams, channels: tuple[str, ...] = (), runner: Runner = RunningJob
) -> RunningJob:
    """Give the lease to a keeper. `channels` name the descriptors that must reach a job in a container."""
    situation, held = session.situation, session.held
    orders = Orders(session.plan.job, session.folder.path, not situation.enclosing, held.claim.ends)
    try:
        if session.plan.container and situation.container:
            folder = container_folder(session.private, situation.container)
            orders = _as_client(session, orders, "join", folder, channels=channels)
        elif session.plan.container:
            folder = _new_container(session)
            orders = replace(_as_client(session, orders, "run", folder), container=folder)
        return runner(orders, held, streams)
    finally:
        held.let_go()


def start_container(session: OpenSession, lifetime: Mapping[str, float]) -> str:
    """Start a container that stays for jobs to enter, and give its name. The lease remains ours."""
    folder = _new_container(session)
    orders = Orders(session.plan.job, session.folder.path, False, container=folder, container_stays=True)
    orders = _as_client(session, orders, "start", folder, lifetime)
    if code := RunningJob(orders, session.held, Streams()).wait().code:
        failure = ProvisionError("the session's container did not start")
        failure.exit_code = code
        raise failure
    if record := session.folder.read():
        session.folder.write(replace(record, container=folder.name))
    return folder.name


def hold(session: OpenSession) -> None:
    """Turn the lease into one that needs no process."""
    state = session.situation.state
    with withdrawn_on_failure(session.held):
        name = session.plan.container and start_container(
            session, {"deadline": boot_time() + _PROVISIONAL_LIFE}
        )
        deadline = boot_time() + (session.situation.request.time or DEFAULT_HOLD)
        if name:
            move_container_deadline(session.private, name, deadline)
        prolong(state, replace(session.held.claim, deadline=deadline, ends=None))
    session.held.withdraw()


def move_container_deadline(private: Path, name: str, deadline: float) -> None:
    folder = container_folder(private, name)
    with writing(folder):
        write_settings(str(folder), {**read_settings(str(folder)), "deadline": deadline})


def _new_container(session: OpenSession) -> Path:
    assert session.plan.container
    folder = new_container_folder(session.private, session.plan.id)
    engine = find_engine()
    if session.plan.container.serves:
        ContainerNote(folder, session.plan.id, engine, None).write()
        return folder
    # With no agent inside to hold the lock, a crash must leak the GPUs rather than let them be used twice.
    lasting = session.situation.state.publish(
        replace(session.held.claim, kind=CONTAINER, deadline=UNTIL_REBOOT, port=None)
    )
    with withdrawn_on_failure(lasting):
        ContainerNote(folder, session.plan.id, engine, lasting.claim.file).write()
    lasting.let_go()
    return folder


def _as_client(
    session: OpenSession,
    orders: Orders,
    action: str,
    folder: Path,
    lifetime: Mapping[str, float] | None = None,
    channels: tuple[str, ...] = (),
) -> Orders:
    assert session.plan.container
    engine = "" if action == "join" else find_engine()
    cache = str(session.private / "images")
    task = ContainerTask(
        action, str(folder), engine, cache, session.plan.container, lifetime or {"jobs": 1}, channels
    )
    return replace(orders, job=task.host_job, client=task)
