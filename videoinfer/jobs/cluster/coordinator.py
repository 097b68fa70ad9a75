"""The coordinator's side of its workers: starting them, dealing out sources, replacing the dead."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from ...errors import DeviceError, describe_error
from ...sources.spec import SourceSpec
from ..brief import Brief
from ..checkpoint_store import SourceEntry
from .messages import (
    Command,
    Death,
    DecoderDemand,
    Describe,
    Described,
    Done,
    Ended,
    Event,
    Finish,
    Launcher,
    LogRecord,
    Open,
    Opened,
    Refused,
    Results,
    Status,
    Store,
    Stored,
    Take,
)
from .sizing import workers_worth_loading
from .work_queue import WorkQueue

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
# How long workers may take to store their progress after a stop.
_STOP_SECONDS = 1.5
# A busy cluster may never place a worker, so its share is kept for it no longer than this.
_AWAITED_SECONDS = 60
# A worker loads the models of so many different graphs before it is given any source.
_MAX_SAMPLES = 256
_MAX_REMEMBERED = 1000
_DEVICE_FAULTS = DeviceError, MemoryError


class _State(Enum):
    STARTING = auto()
    OPEN = auto()
    LOADING = auto()
    READY = auto()
    FINISHING = auto()
    GONE = auto()


@dataclass(eq=False)
class _Member:
    slot: int
    device: str
    state: _State = _State.STARTING
    orders: list[Command] = field(default_factory=list)
    has_answered: bool = False
    places: int = 1
    false_starts: int = 0
    finished: list[str] = field(default_factory=list)


@dataclass
class WorkerLost:
    """A worker has died.

    Attributes:
        again: The sources that will go on from their entries.
        finished: The files that it finished, perhaps without renaming or tabulating them.
    """

    cause: str
    again: list[SourceSpec]
    given_up: list[SourceSpec]
    finished: list[str]

    def verdict(self, source: SourceSpec) -> str:
        how_often = "again and again" if source.is_live else "twice"
        return f"{source.name}: its worker died {how_often} ({self.cause})"


CoordinatorEvent = Store | Results | Ended | Status | WorkerLost


class Coordinator:
    """For one thread, apart from `stop`. `describe`, then `begin`, then `step` while `is_at_work`.

    Args:
        writes: As in `Open`.
        automatic: Keep only the workers that fit on their GPUs, and would be ready in time to help.

    Attributes:
        statuses: The last of each worker that there has been.
        failure: What has stopped the job.
    """

    def __init__(
        self, hosts: Launcher, brief: Brief, *, writes: bool, automatic: bool = False
    ) -> None:
        self.statuses: dict[tuple[int, int], Status] = {}
        self.failure: Exception | None = None
        self.deaths = 0
        self._hosts, self._brief, self._writes = hosts, brief, writes
        self._members = [_Member(slot, device) for slot, device in enumerate(hosts.devices)]
        self._lives = Counter[int]()
        self._backlog: WorkQueue | None = None
        self._entries: Mapping[str, SourceEntry] = {}
        self._samples: list[SourceSpec] = []
        self._answer: Described | None = None
        self._model_names: dict[str, str] = {}
        self._automatic = automatic
        self._measured_devices: set[str] = set()
        self._complaints: list[str] = []
        self._said: dict[str, int] = {}
        self._stop_deadline = math.inf
        self._awaited_until = time.monotonic() + _AWAITED_SECONDS
        for member in self._members:
            self._start(member)

    def _start(self, member: _Member) -> None:
        hosts = self._hosts
        member.orders = [Open(self._brief, member.device, hosts.cores, Path.cwd(), self._writes)]
        member.state, member.has_answered, member.finished = _State.STARTING, False, []
        hosts.start(member.slot)

    def _in(self, *states: _State) -> list[_Member]:
        return [member for member in self._members if member.state in states]

    def describe(self, sources: Sequence[SourceSpec], strictly: bool = True) -> Described:
        """One worker loads the models, so that a cache is filled and a mistake is told once."""
        self._answer = None
        while True:
            if self.failure:
                raise self.failure
            if self._answer:
                return self._answer
            if not self._in(_State.LOADING):
                for member in (self._in(_State.READY) or self._in(_State.OPEN))[:1]:
                    member.state = _State.LOADING
                    member.orders.append(Describe(sources, strictly, self._model_names))
            self.step(lambda events: None)

    def begin(self, sources: Sequence[SourceSpec], entries: Mapping[str, SourceEntry]) -> None:
        """`entries` say where each source goes on. The caller keeps them up to date."""
        self._backlog, self._entries = WorkQueue(sources), entries
        by_graph = {entries[source.name].graph: source for source in sources}
        self._samples = list(by_graph.values())[:_MAX_SAMPLES]
        staff = [*self._in(_State.READY), *self._in(_State.OPEN, _State.STARTING)]
        most_each = len(staff)
        if self._automatic and self._answer:
            gpus = len({member.device for member in staff})
            most_each = workers_worth_loading(sources, gpus, self._answer.models)
        kept = Counter[str]()
        for member in staff:
            if kept[member.device] < most_each and kept.total() < max(len(sources), 1):
                kept[member.device] += 1
            else:
                self._dismiss(member)

    def add(self, files: Sequence[SourceSpec]) -> None:
        """Further ones, with entries by now. Call it before the next `step`."""
        assert self._backlog is not None
        self._backlog.add(files)

    def _neighbours(self, member: _Member) -> list[_Member]:
        """The others on its GPU. Ray's devices have no number, since it chooses them itself."""
        others = self._members if ":" in member.device else []
        return [
            other
            for other in others
            if other.device == member.device and other is not member and other.state != _State.GONE
        ]

    def _make_room(self, first: _Member, fitting: int | None) -> None:
        self._measured_devices.add(first.device)
        if self._automatic and fitting:
            for member in self._neighbours(first)[fitting - 1 :]:
                self._dismiss(member)

    def _may_load(self, member: _Member) -> bool:
        """On each GPU one goes first, to learn how many fit."""
        if not self._automatic or member.device in self._measured_devices:
            return True
        return all(other.state is not _State.LOADING for other in self._neighbours(member))

    @property
    def is_at_work(self) -> bool:
        return any(member.state is not _State.GONE for member in self._members)

    @property
    def is_stopped(self) -> bool:
        return self._stop_deadline < math.inf

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._stop_deadline = min(self._stop_deadline, time.monotonic() + _STOP_SECONDS)

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.stop()

    def step(self, handle: Callable[[list[CoordinatorEvent]], None]) -> None:
        """Wait a moment for news. `handle` must have stored any entries when it returns."""
        # Held back at first: if no worker can load the models, one error says it all.
        while self._complaints and self._backlog is not None:
            log.warning("%s", self._complaints.pop(0))
        self._give_orders()
        events: list[CoordinatorEvent] = []
        for slot, answer in self._hosts.receive(_POLL_SECONDS):
            member = self._members[slot]
            if member.state is _State.GONE:
                continue
            if isinstance(answer, Death):
                events += self._replace(member, answer.cause)
                continue
            member.has_answered = True
            for news in answer:
                events += self._hear(member, news)
        try:
            handle(events)
        except Exception as error:
            # No worker may be told that its entries are safe.
            self.fail(error)
            for member in self._members:
                self._dismiss(member)

    def _give_orders(self) -> None:
        backlog, now = self._backlog, time.monotonic()
        is_over = self.is_stopped or (backlog is not None and not backlog)
        awaited = [_State.STARTING] * (now < self._awaited_until)
        workers = len(self._in(_State.OPEN, _State.LOADING, _State.READY, *awaited))
        for member in self._members:
            at_work = member.state in (_State.READY, _State.FINISHING)
            if is_over and (not at_work or now > self._stop_deadline):
                self._dismiss(member)
            if not member.has_answered or member.state is _State.GONE:
                continue
            if is_over:
                member.state = _State.FINISHING
                member.orders.append(Finish(at_once=self.is_stopped))
            elif backlog and member.state is _State.OPEN and self._may_load(member):
                member.state = _State.LOADING
                member.orders.append(Describe(self._samples, True, self._model_names))
            elif backlog and at_work:
                dealt = backlog.deal(member.slot, member.places, workers)
                neighbours = (other.slot for other in self._neighbours(member))
                member.orders.append(DecoderDemand(backlog.rivals(neighbours)))
                if dealt:
                    member.orders.append(Take(dealt, [self._entries[s.name] for s in dealt]))
            self._hosts.send(member.slot, member.orders)
            member.orders, member.has_answered = [], False

    def _hear(self, member: _Member, news: Event) -> list[CoordinatorEvent]:
        backlog, slot = self._backlog, member.slot
        match news:
            case LogRecord():
                self._repeat(slot, news)
            case Opened():
                member.state = _State.OPEN
            case Described():
                member.state, member.places, member.false_starts = _State.READY, news.places, 0
                self._answer, self._model_names = news, news.model_names | self._model_names
                if backlog is None or member.device not in self._measured_devices:
                    self._make_room(member, news.fitting)
            case Refused():
                self._drop(member, news.error)
            case Done():
                self._dismiss(member)
                if news.error:
                    self.fail(news.error)
            case Status():
                self.statuses[slot, self._lives[slot]] = news
                if backlog is not None:
                    reports = news.summary["sources"]
                    backlog.advance(slot, {name: own["frames"] for name, own in reports.items()})
                return [news]
            case Ended():
                assert backlog is not None
                (backlog.end if news.awaits_store else backlog.release)(slot, news.name)
                return [news]
            case Store():
                assert backlog is not None
                member.orders.append(Stored())
                for name in (entry.name for entry in news.entries if entry.finished):
                    backlog.release(slot, name)
                    member.finished.append(name)
                return [news]
            case Results():
                return [news]
        return []

    def _repeat(self, slot: int, said: LogRecord) -> None:
        """Workers that load the same models have the same to say."""
        if len(self._said) > _MAX_REMEMBERED:
            self._said.clear()
        if self._said.setdefault(said.message, slot) == slot:
            log.log(said.level, "%s", said.message)

    def _replace(self, member: _Member, cause: str) -> list[CoordinatorEvent]:
        self._lives[member.slot] += 1
        if self.is_stopped:
            # A signal to the whole group may have done it, so no source is to blame.
            self._dismiss(member)
            return [WorkerLost(cause, [], [], member.finished)]
        self.deaths += 1
        again, given_up = ([], []) if self._backlog is None else self._backlog.lose(member.slot)
        lost = WorkerLost(cause, again, given_up, member.finished)
        if again:
            log.warning("A worker died (%s). Its %d source(s) go on.", cause, len(again))
        member.false_starts += member.state not in (_State.READY, _State.FINISHING)
        if member.false_starts > 1:
            self._drop(member, DeviceError(f"a worker died twice as it started ({cause})"))
        else:
            self._start(member)
        return [lost]

    def _drop(self, member: _Member, error: Exception) -> None:
        """It cannot load the models. At first, that means that none on its device can."""
        self._dismiss(member)
        if self._backlog is None:
            # Another GPU may have the memory that this one lacks.
            is_local = ":" in member.device and isinstance(error, _DEVICE_FAULTS)
            for other in self._neighbours(member) if is_local else self._members:
                self._dismiss(other)
        if self.is_at_work:
            reason = describe_error(error)
            self._complaints.append(f"Going on without a worker on {member.device}: {reason}")
        else:
            self.fail(error)

    def _dismiss(self, member: _Member) -> None:
        if member.state is not _State.GONE:
            member.state = _State.GONE
            self._hosts.dismiss(member.slot)
