"""The stages for a process that a launcher started: one rank leases for its host, and each plans for itself."""

from __future__ import annotations

import base64
import contextlib
import os
import pickle
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from ..choose import Choice
from ..launch.agent import wire
from ..launch.agent.linux import bind_cpus
from ..launch.context import Context, discover_context, error_for
from ..launch.environment import user_settings
from ..launch.plan import check_options
from ..launch.ranks import network, slurm
from ..launch.ranks.detect import LauncherRank
from ..launch.ranks.meeting import Meeting
from ..launch.ranks.origin import granted_cpus
from ..launch.ranks.variables import check_container
from ..launch.ranks.world import Host, World, check_hosts
from ..leases.claim import JOB, Claim
from ..leases.folder import Held
from ..request import Request
from ..topology.errors import BusyError, InputError, ProvisionError, UnavailableError
from .containers import ContainerNote, container_folder
from .discover import Situation, discover
from .lease import Lease, Waiting, new_session_id, propose, take_lease
from .private import own_private_folder
from .start import OpenSession, plan_for, prepare_lease, settle, start_container

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Grant:
    """What a host's leading rank has found and chosen, for the others."""

    situation: Situation
    claim: Claim
    choice: Choice


class Agreement:
    """Every rank of a job makes one, and calls the same method. A refusal is raised in all of them."""

    def __init__(
        self,
        request: Request,
        rank: LauncherRank,
        meeting: Meeting,
        on_refusal: Callable[[ProvisionError], None] | None = None,
        discovered: Situation | None = None,
    ) -> None:
        """`on_refusal` is called in one rank of the job, before any other can end and have it killed."""
        self._request, self._rank, self._meeting = request, rank, meeting
        self._on_refusal = on_refusal or (lambda error: None)
        self._discovered = discovered
        self._container: ContainerNote | None = None

    def preview(self) -> Grant | None:
        """What a leading rank would lease. The others get None."""
        _, hellos = self._introduce()
        if not self._meeting.leads:
            self._hear_from(self._meeting.ranks.hub)
            return None
        with self._refusal_passed_on():
            situation = self._survey(hellos)
            claim, choice = self._on_every_host(
                lambda: propose(situation, situation.machine, situation.state.scan(), new_session_id(), JOB)
            )
            situation = self._with_port(situation, claim)
        self._meeting.ranks.scatter({})
        return Grant(situation, claim, choice)

    def open(
        self,
        on_wait: Callable[[Waiting], None] | None = None,
        on_open: Callable[[OpenSession], None] | None = None,
    ) -> OpenSession:
        """`on_open` is called in each host's leading rank, before any rank goes on."""
        context, hellos = self._introduce()
        if not self._meeting.leads:
            return self._follow(context)
        with self._refusal_passed_on(), contextlib.ExitStack() as undo:
            situation = self._survey(hellos)
            lease = self._on_every_host(lambda: self._lease(situation, on_wait, undo))
            situation = self._with_port(situation, lease.held.claim)
            undo.callback(self.remove_container)
            session = self._on_every_host(lambda: self._settle(situation, lease))
            if on_open:
                on_open(session)
            undo.pop_all()
        grant = pickle.dumps(Grant(session.situation, lease.held.claim, lease.choice))
        self._meeting.ranks.scatter({"grant": base64.b64encode(grant).decode()}, [lease.held.fd])
        return session

    def remove_container(self) -> None:
        """For the leading rank, once the others have ended. The container would also end by itself."""
        if self._container and self._discovered:
            with contextlib.suppress(ProvisionError):
                self._container.clear(self._discovered.state, os.geteuid())

    def _introduce(self) -> tuple[Context | None, list[dict[str, Any] | None]]:
        """Ranks may have different commands, so each checks its own."""
        request = self._request
        hello: dict[str, Any] = {
            "rank": self._rank.rank,
            "wish": repr((request.demand, request.topology, request.launch.container)),
            "terms": _terms(request),
            "view": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "cpus": sorted(granted_cpus(self._rank)),
        }
        context = None
        if not self._meeting.leads:
            try:
                context = discover_context(request.launch, 1)
                check_options(request.launch, context)
            except ProvisionError as error:
                hello |= _refusal(error)
        return context, self._meeting.ranks.gather(hello)

    def _survey(self, hellos: Sequence[Mapping[str, Any] | None]) -> Situation:
        situation, host = self._on_every_host(lambda: self._discover(hellos))
        terms = _terms(self._request)
        found = self._share({"host": asdict(host), "address": self._meeting.address, "terms": terms})
        found.sort(key=lambda each: each["host"]["ranks"])
        leaders = [{"rank": each["host"]["ranks"][0], "terms": each["terms"]} for each in found]
        hosts = tuple(Host(**each["host"]) for each in found)
        are_pes = self._request.launch.nvshmem and not situation.context.launcher

        def check_job() -> list[str]:
            _check_terms(leaders)
            return check_hosts(hosts, self._rank.launcher, are_pes)

        warnings = self._on_every_host(check_job, name=False)
        world = World(hosts, self._rank.rank, self._meeting.key)
        if len(hosts) > 1:
            interface = network.interfaces().get(self._meeting.address or "")
            world = replace(world, address=found[0]["address"], interface=interface)
        warnings = warnings if world.here == hosts[0] else []
        return replace(_in_world(situation, world), warnings=(*situation.warnings, *warnings))

    def _discover(self, hellos: Sequence[Mapping[str, Any] | None]) -> tuple[Situation, Host]:
        ranks = _checked(hellos, self._rank)
        launch = self._request.launch
        cpus = frozenset(cpu for each in ranks for cpu in each["cpus"])
        if launch.bind != "none":
            bind_cpus(sorted(cpus))
        situation = self._discovered = self._discovered or discover(self._request, self._rank.local_size)
        context = replace(situation.context, cpus=cpus)
        _check_form(self._request, self._rank, context)
        settings = sorted(name for name in user_settings(launch, context) if name.startswith("NVSHMEM_"))
        host = Host(socket.gethostname(), sorted(each["rank"] for each in ranks), settings)
        return replace(situation, context=context), host

    def _lease(
        self, situation: Situation, on_wait: Callable[[Waiting], None] | None, undo: contextlib.ExitStack
    ) -> Lease:
        prepare_lease(situation, JOB)
        lease = take_lease(situation, JOB, on_wait)
        undo.callback(lease.held.withdraw)
        return lease

    def _with_port(self, situation: Situation, claim: Claim) -> Situation:
        world = situation.context.world
        assert world
        ports = self._share({"first": world.here == world.hosts[0], "port": claim.port})
        return _in_world(
            situation, replace(world, port=next(each["port"] for each in ports if each["first"]))
        )

    def _settle(self, situation: Situation, lease: Lease) -> OpenSession:
        session = settle(situation, lease)
        if not session.plan.container or not session.plan.container.serves or situation.container:
            return session
        name = start_container(session, {"jobs": self._rank.local_size})
        self._container = ContainerNote.read(container_folder(session.private, name))
        return replace(session, situation=replace(situation, container=name))

    def _follow(self, context: Context | None) -> OpenSession:
        fds: list[int] = []
        message = self._hear_from(self._meeting.ranks.hub, fds)
        # The kernel has vouched that the sender runs as this same user.
        grant: Grant = pickle.loads(base64.b64decode(message["grant"]))
        theirs = grant.situation.context
        assert context and theirs.world
        if self._request.launch.bind != "none":
            bind_cpus(sorted(theirs.cpus))
        context = replace(context, cpus=theirs.cpus, world=replace(theirs.world, rank=self._rank.rank))
        situation = replace(grant.situation, request=self._request, context=context)
        held = Held(situation.state, grant.claim, fds[0])
        try:
            plan = plan_for(situation, grant.claim, grant.choice)
            return OpenSession(situation, held, plan, own_private_folder(situation.state.path))
        except ProvisionError as error:  # the others have gone ahead
            held.let_go()
            self._on_refusal(error)
            self._meeting.report_failure(error.exit_code)
            raise

    def _on_every_host(self, step: Callable[[], _Result], name: bool = True) -> _Result:
        """Take a step, and go on only if it has succeeded on all hosts."""
        try:
            result = step()
        except (ProvisionError, OSError) as error:
            where = f"on {socket.gethostname()}: " if name and not self._rank.on_one_host else ""
            self._share(_refusal(error, where))
            raise
        self._share({})
        return result

    def _share(self, message: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Every host's message, unless one of them is a refusal."""
        hosts = self._meeting.hosts
        messages = [
            _gone("another host's leading rank") if each is None else each for each in hosts.gather(message)
        ]
        if hosts.hub:
            return list(self._hear_from(hosts.hub)["all"])
        refusal = next((each for each in messages if "error" in each), None)
        if refusal:
            self._on_refusal(_error_of(refusal))
        hosts.scatter(refusal or {"all": messages})
        if refusal:
            raise _error_of(refusal)
        return messages

    def _hear_from(self, hub: socket.socket | None, fds: list[int] | None = None) -> dict[str, Any]:
        assert hub
        message = wire.receive(hub, fds)
        if message is None:
            message = _gone("the job's leading rank")
            self._on_refusal(_error_of(message))
        if "error" in message:
            raise _error_of(message)
        return message

    @contextlib.contextmanager
    def _refusal_passed_on(self) -> Iterator[None]:
        try:
            yield
        except ProvisionError as error:
            self._meeting.ranks.scatter(_refusal(error))
            raise


def _in_world(situation: Situation, world: World) -> Situation:
    return replace(situation, context=replace(situation.context, world=world))


def _refusal(error: Exception, where: str = "") -> dict[str, Any]:
    return {"error": f"{where}{error}", "code": getattr(error, "exit_code", UnavailableError.exit_code)}


def _gone(who: str) -> dict[str, Any]:
    return _refusal(UnavailableError(f"{who} ended before the job could start; its own message says why"))


def _error_of(refusal: Mapping[str, Any]) -> ProvisionError:
    if refusal["code"] == BusyError.exit_code:
        return BusyError(refusal["error"])
    return error_for(refusal["code"], refusal["error"])


def _terms(request: Request) -> str:
    """What must be the same on every host."""
    return repr((request.launch.nvshmem, request.launch.heap))


def _check_terms(ranks: Sequence[Mapping[str, Any]]) -> None:
    if odd := next((each for each in ranks if each["terms"] != ranks[0]["terms"]), None):
        raise InputError(
            f"ranks {ranks[0]['rank']} and {odd['rank']} are one job but ask for different things; "
            "give them the same --nvshmem and --heap"
        )


def _checked(hellos: Sequence[Mapping[str, Any] | None], rank: LauncherRank) -> list[Mapping[str, Any]]:
    ranks = [hello or _gone("another rank") for hello in hellos]
    if refusal := next((each for each in ranks if "error" in each), None):
        raise _error_of(refusal)
    if odd := next((each for each in ranks if each["wish"] != ranks[0]["wish"]), None):
        raise InputError(
            f"ranks {ranks[0]['rank']} and {odd['rank']} share one lease but ask for different things; "
            "give them the same GPU and container options"
        )
    _check_terms(ranks)
    views = [each["view"] for each in ranks]
    if rank.launcher == "srun":
        slurm.check_peers_visible(rank, os.environ, views)
    if len(set(views)) > 1:
        raise InputError(
            "the ranks of this host have different CUDA_VISIBLE_DEVICES, but each must see the whole set; "
            "remove the script that sets it for each rank, and choose a GPU by LOCAL_RANK"
        )
    return ranks


def _check_form(request: Request, rank: LauncherRank, context: Context) -> None:
    launch, inner = request.launch, context.launcher
    if request.wait is not None and not rank.on_one_host:
        raise InputError(
            "--wait cannot be used on several hosts: two jobs could each hold one host and wait for the other "
            "for ever; leave it out, and retry on exit code 75"
        )
    if launch.nproc:
        raise InputError(
            f"the launcher has started {rank.size} ranks already, and -n would make each a separate job; "
            "leave out -n, and have the launcher start one rank per PE"
        )
    if inner and inner.kind != "torchrun" and not inner.words:
        raise InputError(
            f"--launcher {inner.kind} is for a command that calls mpirun itself, and the launcher around "
            "provision is found without it; leave it out"
        )
    if inner and inner.kind != "torchrun":
        raise InputError(
            f"each of the launcher's {rank.size} ranks would start another MPI launcher; keep only one of the two"
        )
    if inner and rank.local_size > 1:
        raise InputError(
            f"torchrun starts a host's workers itself, but {rank.local_size} ranks here would each run it; "
            "start one per host: srun --ntasks-per-node=1, mpirun --map-by ppr:1:node or mpiexec -ppn 1"
        )
    if launch.nvshmem and launch.command is not None and not inner:
        slurm.check_bootstrap(rank)
    if launch.container:
        check_container(launch.container, "none" if inner else rank.channel, rank.on_one_host, context.uid)
