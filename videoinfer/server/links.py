"""How a server reaches its shards, in its own process and in workers."""

import itertools
import logging
import math
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from ..config import RunConfig
from ..errors import DeviceError, OutputError, describe_error
from ..graph.builder import Graph
from ..jobs.cluster import messages as m
from ..jobs.cluster.supervisor import Phase, Supervisor, WorkerSlot
from ..stats import RunSummary
from ..util.backoff import Backoff
from .errors import HttpError
from .reports import ShardReport
from .shard import STUCK_SECONDS, Shard
from .sse import SseHub
from .worker import NewRecords, ShardAnswer, ShardCall

log = logging.getLogger(__name__)

Outcome = TypeVar("Outcome")
Arguments = TypeVarTuple("Arguments")
# A worker that has been silent for so long is unresponsive, and routes use its last report.
RESPONSE_SECONDS = 2.0
# A worker that has lasted so long is replaced at once. Any other waits longer each time.
_LASTING_SECONDS = 60


class ShardLink(ABC):
    """The server's end of one shard, for one life of its process.

    Attributes:
        slot: Its number, which its replacement will have too.
        report: Its latest from while it ran.
        last_report: Its very latest, for the summary.
        retired: The sum of the last summaries of the workers that have died in its slot, if any.
        cause: Why it has gone, once it has.
    """

    def __init__(self, slot: int, sse: SseHub) -> None:
        self.slot, self._sse = slot, sse
        self.report = self.last_report = ShardReport(RunSummary(sources={}))
        self.retired: Sequence[RunSummary] = ()
        self.is_up = False
        self.cause: str | None = None

    @abstractmethod
    def call(
        self, method: Callable[[Shard, *Arguments], Future[Outcome]], *arguments: *Arguments
    ) -> Future[Outcome]:
        """Safe from any thread. See Note [Calls to a shard]. A death fails it with status 503."""

    @property
    @abstractmethod
    def is_healthy(self) -> bool: ...

    @property
    def is_responsive(self) -> bool:
        return self.is_up

    def refresh(self) -> Future[None]:
        """Done when `report` is new, or cannot be."""
        noted = Future[None]()
        noted.set_running_or_notify_cancel()

        def note(answer: Future[ShardReport]) -> None:
            if not answer.exception():
                self.note(answer.result())
            noted.set_result(None)

        self.call(Shard.report).add_done_callback(note)
        return noted

    def note(self, report: ShardReport) -> None:
        if report.number > self.last_report.number:
            self.last_report = report
            self.report = self.report if report.is_stopped else report
        self._sse.add_events(report.events)


class LocalLink(ShardLink):
    """The link to a shard in this process."""

    def __init__(self, shard: Shard, sse: SseHub) -> None:
        super().__init__(0, sse)
        self.shard, self.is_up = shard, True

    def call(
        self, method: Callable[[Shard, *Arguments], Future[Outcome]], *arguments: *Arguments
    ) -> Future[Outcome]:
        return self.shard.call(method, *arguments)

    @property
    def is_healthy(self) -> bool:
        return self.shard.is_healthy


class WorkerLink(ShardLink):
    """The link to a shard in a worker. The coordinator's thread carries its calls."""

    def __init__(self, slot: int, sse: SseHub, retired: Sequence[RunSummary]) -> None:
        super().__init__(slot, sse)
        self.retired, self.heard_at = retired, time.monotonic()
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._unsent: list[ShardCall] = []
        self._unanswered: dict[int, Future[Any]] = {}

    def call(
        self, method: Callable[[Shard, *Arguments], Future[Outcome]], *arguments: *Arguments
    ) -> Future[Outcome]:
        future = Future[Outcome]()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self.is_up:
                self._unsent.append(call := ShardCall(next(self._numbers), method, arguments))
                self._unanswered[call.number] = future
            else:
                future.set_exception(self._absence())
        return future

    def _absence(self) -> HttpError:
        return HttpError(503, f"a worker died ({self.cause})")

    @property
    def is_healthy(self) -> bool:
        is_heard = time.monotonic() - self.heard_at <= STUCK_SECONDS
        return not self.is_up or (is_heard and self.report.is_healthy)

    @property
    def is_responsive(self) -> bool:
        return self.is_up and time.monotonic() - self.heard_at <= RESPONSE_SECONDS

    def take_calls(self) -> list[ShardCall]:
        with self._lock:
            self.heard_at, calls, self._unsent = time.monotonic(), self._unsent, []
        return calls

    def resolve(self, answer: ShardAnswer) -> None:
        with self._lock:
            future = self._unanswered.pop(answer.number, None)
        if future and answer.error:
            future.set_exception(answer.error)
        elif future:
            future.set_result(answer.outcome)

    def end(self, cause: str) -> None:
        with self._lock:
            self.cause, self.is_up = self.cause or cause, False
            unanswered, self._unanswered, self._unsent = self._unanswered, {}, []
        for future in unanswered.values():
            future.set_exception(self._absence())


@dataclass(eq=False, kw_only=True)
class _Slot(WorkerSlot):
    """A worker's place, with its present link, and when the next one may start."""

    link: WorkerLink
    opened_at: float | None = None
    restart_at: float = math.inf
    backoff: Backoff = field(default_factory=lambda: Backoff(0.5, 30, 0))


class ServerCoordinator(Supervisor[_Slot]):
    """Runs a server's workers. `run` needs a thread, and all else is safe from any other.

    A worker that has once opened is replaced for as long as the server runs.

    Attributes:
        links: By slot, the present one of each worker that has not been given up.
        make_graph: For the workers that start from now on.
        refusals: By slot, why a worker was given up.
        served_at: When a worker was last up.
    """

    # No checkpoint brings back a camera's records. Docker waits twice as long before it kills.
    _stop_seconds = 5.0

    def __init__(
        self, launcher: m.Launcher, make_graph: Callable[[], Graph], config: RunConfig, sse: SseHub
    ) -> None:
        super().__init__(launcher)
        self.links: dict[int, WorkerLink] = {}
        self.make_graph, self.served_at = make_graph, time.monotonic()
        self.refusals: dict[int, Exception] = {}
        out = config.out and config.out.absolute()
        self._config, self._sse = replace(config, cores=launcher.cores, out=out), sse
        self._lock = threading.Lock()
        self._requests = queue.SimpleQueue[Callable[[], None]]()

    def add_worker(self, slot: int) -> WorkerLink:
        member = _Slot(slot, self._launcher.devices[slot], link=self._new_link(slot))
        self._requests.put(lambda: self._launch(member))
        return member.link

    def give_up(self, slot: int, error: Exception) -> None:
        """Go on without a worker that has no cameras."""
        self._unlist(slot, error)
        self._requests.put(lambda: self._dismiss(self._members[slot]))

    def _unlist(self, slot: int, error: Exception) -> None:
        with self._lock:
            self.refusals[slot] = error
            self.links = {own: link for own, link in self.links.items() if own != slot}

    def _new_link(self, slot: int, *retired: RunSummary) -> WorkerLink:
        with self._lock:
            self.links = self.links | {slot: WorkerLink(slot, self._sse, retired)}
            return self.links[slot]

    def _launch(self, member: _Slot) -> None:
        config, member.restart_at = replace(self._config, device=member.device), math.inf
        try:
            self._start(member, m.Open(self.make_graph, config, Path.cwd(), writes=True))
        except DeviceError as error:
            member.false_starts += 1
            self._replace(member, describe_error(error))

    def run(self) -> None:
        """Until it has been stopped and the workers have ended. Raises what has stopped it."""
        try:
            while self.is_running or not self.is_stopped:
                while not self._requests.empty():
                    self._requests.get()()
                for member in self._in(Phase.STARTING):
                    if time.monotonic() > member.restart_at:
                        self._launch(member)
                for member, event in self._exchange(is_over=False):
                    self._handle(member, event)
        finally:
            for link in self.links.values():
                link.end("the server is stopping")
        if self.failure:
            raise self.failure

    def _instruct(self, member: _Slot) -> None:
        member.commands += member.link.take_calls()
        if member.link.is_up:
            self.served_at = time.monotonic()

    def _handle(self, member: _Slot, event: m.Event | m.Death) -> None:
        link = member.link
        match event:
            case NewRecords():
                self._sse.add_records(event.records)
            case ShardAnswer():
                link.resolve(event)
            case ShardReport():
                link.note(event)
            case m.Opened():
                member.state, member.opened_at, link.is_up = Phase.READY, time.monotonic(), True
            case m.Done(error) if self.is_stopped or isinstance(error, OutputError):
                # Results that cannot be written stop a server, wherever its pipelines are.
                self._dismiss(member, is_done=True)
                if error:
                    self.fail(error)
            case m.Done(error) if error and member.opened_at is None:
                self._unlist(member.slot, error)
                self._dismiss(member)
            case m.Done(error):
                link.end(describe_error(error) if error else "it was told to stop")
            case m.Death(cause):
                self._replace(member, cause)

    def _replace(self, member: _Slot, cause: str) -> None:
        link, now = member.link, time.monotonic()
        link.end(cause)
        if self.is_stopped or member.slot not in self.links:
            self._dismiss(member)
        elif member.opened_at is None and member.false_starts > 1:
            self._unlist(member.slot, DeviceError(f"a worker died twice as it started ({cause})"))
            self._dismiss(member)
        else:
            count = len(link.report.cameras)
            log.warning(
                "A worker died (%s), and is replaced. It had %d source(s).", link.cause, count
            )
            if member.state is Phase.READY and now - (member.opened_at or now) > _LASTING_SECONDS:
                member.backoff.reset()
            retired, last = link.retired, link.last_report
            if last.number:
                retired = [RunSummary.of_workers([*retired, last.summary.after_death()])]
            member.link = self._new_link(member.slot, *retired)
            member.state, member.has_answered = Phase.STARTING, False
            member.restart_at = now + member.backoff.after_failure()

    def _dismiss(self, member: _Slot, *, is_done: bool = False) -> None:
        if self.is_stopped and member.link.is_up and not is_done:
            log.warning("A worker did not stop in time, so its last records may be lost.")
        member.link.end("it was dismissed")
        super()._dismiss(member, is_done=is_done)
