"""The coordinator's side of its workers: starting them, assigning sources, replacing the dead."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path

from ...config import RunConfig
from ...errors import DeviceError, describe_error
from ...graph.builder import Graph
from ...sources.spec import SourceSpec
from ..checkpoint_store import SourceEntry
from . import messages as m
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


class _Phase(Enum):
    """How far a worker has come."""

    STARTING = auto()
    OPEN = auto()
    LOADING = auto()
    READY = auto()
    FINISHING = auto()
    GONE = auto()


@dataclass(eq=False)
class _Slot:
    """The place of one worker, which outlasts its death."""

    slot: int
    device: str
    state: _Phase = _Phase.STARTING
    commands: list[m.Command] = field(default_factory=list)
    has_answered: bool = False
    places: int = 1
    lives: int = 0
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


CoordinatorEvent = m.Store | m.Results | m.Progress | m.Ended | m.WorkerStatus | WorkerLost


class Coordinator:
    """Runs a job's workers. Call `describe`, then `begin`, then `step` while `is_running`.

    For one thread, apart from `stop`.

    Args:
        automatic: Keep only the workers that fit on their GPUs, and would be ready in time to help.

    Attributes:
        statuses: The last of each worker that there has been.
        failure: What has stopped the job.
    """

    def __init__(
        self,
        launcher: m.Launcher,
        make_graph: Callable[[], Graph],
        config: RunConfig,
        *,
        writes: bool,
        automatic: bool = False,
    ) -> None:
        self.statuses: dict[tuple[int, int], m.WorkerStatus] = {}
        self.failure: Exception | None = None
        self.deaths = 0
        self._launcher, self._writes = launcher, writes
        self._make_graph, self._config = make_graph, replace(config, cores=launcher.cores)
        self._members = [_Slot(slot, device) for slot, device in enumerate(launcher.devices)]
        self._queue: WorkQueue | None = None
        self._entries: Mapping[str, SourceEntry] = {}
        self._samples: list[SourceSpec] = []
        self._answer: m.Described | None = None
        self._model_names: dict[str, str] = {}
        self._automatic = automatic
        self._measured_devices: set[str] = set()
        self._warnings: list[str] = []
        self._logged: dict[str, int] = {}
        self._stop_deadline = math.inf
        self._awaited_until = time.monotonic() + _AWAITED_SECONDS
        for member in self._members:
            self._start(member)

    def _start(self, member: _Slot) -> None:
        config = replace(self._config, device=member.device)
        member.commands = [m.Open(self._make_graph, config, Path.cwd(), self._writes)]
        member.state, member.has_answered, member.finished = _Phase.STARTING, False, []
        self._launcher.start(member.slot)

    def _in(self, *states: _Phase) -> list[_Slot]:
        return [member for member in self._members if member.state in states]

    def describe(self, sources: Sequence[SourceSpec], strictly: bool = True) -> m.Described:
        """One worker loads the models, so that a cache is filled and a mistake is told once."""
        self._answer = None
        while True:
            if self.failure:
                raise self.failure
            if self._answer:
                return self._answer
            if not self._in(_Phase.LOADING):
                for member in (self._in(_Phase.READY) or self._in(_Phase.OPEN))[:1]:
                    member.state = _Phase.LOADING
                    member.commands.append(m.Describe(sources, strictly, self._model_names))
            self.step(lambda events: None)

    def begin(self, sources: Sequence[SourceSpec], entries: Mapping[str, SourceEntry]) -> None:
        """`entries` say where each source goes on. The caller keeps them up to date."""
        self._queue, self._entries = WorkQueue(sources), entries
        by_graph = {entries[source.name].graph: source for source in sources}
        self._samples = list(by_graph.values())[:_MAX_SAMPLES]
        usable = [*self._in(_Phase.READY), *self._in(_Phase.OPEN, _Phase.STARTING)]
        max_each = len(usable)
        if self._automatic and self._answer:
            gpus = len({member.device for member in usable})
            max_each = workers_worth_loading(sources, gpus, self._answer.models)
        kept = Counter[str]()
        for member in usable:
            if kept[member.device] < max_each and kept.total() < max(len(sources), 1):
                kept[member.device] += 1
            else:
                self._dismiss(member)

    def add(self, files: Sequence[SourceSpec]) -> None:
        """Further ones, with entries by now. Call it before the next `step`."""
        assert self._queue is not None
        self._queue.add(files)

    def _neighbours(self, member: _Slot) -> list[_Slot]:
        """The others on its GPU. Ray's devices have no number, since it chooses them itself."""
        others = self._members if ":" in member.device else []
        return [
            other
            for other in others
            if other.device == member.device and other is not member and other.state != _Phase.GONE
        ]

    def _make_room(self, first: _Slot, fitting: int | None) -> None:
        self._measured_devices.add(first.device)
        if self._automatic and fitting:
            for member in self._neighbours(first)[fitting - 1 :]:
                self._dismiss(member)

    def _may_load(self, member: _Slot) -> bool:
        """On each GPU one goes first, to learn how many fit."""
        if not self._automatic or member.device in self._measured_devices:
            return True
        return all(other.state is not _Phase.LOADING for other in self._neighbours(member))

    @property
    def is_running(self) -> bool:
        return any(member.state is not _Phase.GONE for member in self._members)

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
        """Wait a moment for events. `handle` must have stored any entries when it returns."""
        # Held back at first: if no worker can load the models, one error says it all.
        while self._warnings and self._queue is not None:
            log.warning("%s", self._warnings.pop(0))
        self._give_commands()
        events: list[CoordinatorEvent] = []
        for slot, answer in self._launcher.receive(_POLL_SECONDS):
            member = self._members[slot]
            if member.state is _Phase.GONE:
                continue
            if isinstance(answer, m.Death):
                events += self._replace(member, answer.cause)
                continue
            member.has_answered = True
            for event in answer:
                events += self._handle(member, event)
        try:
            handle(events)
        except Exception as error:
            # No worker may be told that its entries are safe.
            self.fail(error)
            for member in self._members:
                self._dismiss(member)

    def _give_commands(self) -> None:
        queue, now = self._queue, time.monotonic()
        is_over = self.is_stopped or (queue is not None and not queue)
        awaited = [_Phase.STARTING] * (now < self._awaited_until)
        workers = len(self._in(_Phase.OPEN, _Phase.LOADING, _Phase.READY, *awaited))
        for member in self._members:
            is_working = member.state in (_Phase.READY, _Phase.FINISHING)
            if is_over and (not is_working or now > self._stop_deadline):
                self._dismiss(member)
            if not member.has_answered or member.state is _Phase.GONE:
                continue
            if is_over:
                member.state = _Phase.FINISHING
                member.commands.append(m.Finish(at_once=self.is_stopped))
            elif queue and member.state is _Phase.OPEN and self._may_load(member):
                member.state = _Phase.LOADING
                member.commands.append(m.Describe(self._samples, True, self._model_names))
            elif queue and is_working:
                assigned = queue.assign(member.slot, member.places, workers)
                neighbours = (other.slot for other in self._neighbours(member))
                member.commands.append(m.DecoderDemand(queue.decoder_demand(neighbours)))
                if assigned:
                    entries = [self._entries[source.name] for source in assigned]
                    member.commands.append(m.Take(assigned, entries))
            self._launcher.send(member.slot, member.commands)
            member.commands, member.has_answered = [], False

    def _handle(self, member: _Slot, event: m.Event) -> list[CoordinatorEvent]:
        queue, slot = self._queue, member.slot
        match event:
            case m.LogRecord():
                self._forward_log(slot, event)
            case m.Opened():
                member.state = _Phase.OPEN
            case m.Described():
                member.state, member.places, member.false_starts = _Phase.READY, event.places, 0
                self._answer, self._model_names = event, event.model_names | self._model_names
                if queue is None or member.device not in self._measured_devices:
                    self._make_room(member, event.fitting)
            case m.Refused():
                self._drop(member, event.error)
            case m.Done():
                self._dismiss(member, is_done=True)
                if event.error:
                    self.fail(event.error)
            case m.WorkerStatus():
                self.statuses[slot, member.lives] = event
                if queue is not None:
                    stats = event.summary.sources
                    queue.advance(slot, {name: own.frames for name, own in stats.items()})
                return [event]
            case m.Ended():
                assert queue is not None
                (queue.end if event.awaits_store else queue.release)(slot, event.name)
                return [event]
            case m.Store():
                assert queue is not None
                member.commands.append(m.Stored())
                for name in (entry.name for entry in event.entries if entry.finished):
                    queue.release(slot, name)
                    member.finished.append(name)
                return [event]
            case m.Results() | m.Progress():
                return [event]
        return []

    def _forward_log(self, slot: int, record: m.LogRecord) -> None:
        """Workers that load the same models have the same to say."""
        if len(self._logged) > _MAX_REMEMBERED:
            self._logged.clear()
        if self._logged.setdefault(record.message, slot) == slot:
            log.log(record.level, "%s", record.message)

    def _replace(self, member: _Slot, cause: str) -> list[CoordinatorEvent]:
        member.lives += 1
        if self.is_stopped:
            # A signal to the whole group may have done it, so no source is to blame.
            self._dismiss(member)
            return [WorkerLost(cause, [], [], member.finished)]
        self.deaths += 1
        again, given_up = ([], []) if self._queue is None else self._queue.lose(member.slot)
        lost = WorkerLost(cause, again, given_up, member.finished)
        if again:
            log.warning("A worker died (%s). Its %d source(s) go on.", cause, len(again))
        member.false_starts += member.state not in (_Phase.READY, _Phase.FINISHING)
        if member.false_starts > 1:
            self._drop(member, DeviceError(f"a worker died twice as it started ({cause})"))
        else:
            self._start(member)
        return [lost]

    def _drop(self, member: _Slot, error: Exception) -> None:
        """It cannot load the models. At first, that means that none on its device can."""
        self._dismiss(member)
        if self._queue is None:
            # Another GPU may have the memory that this one lacks.
            is_local = ":" in member.device and isinstance(error, _DEVICE_FAULTS)
            for other in self._neighbours(member) if is_local else self._members:
                self._dismiss(other)
        if self.is_running:
            reason = describe_error(error)
            self._warnings.append(f"Going on without a worker on {member.device}: {reason}")
        else:
            self.fail(error)

    def _dismiss(self, member: _Slot, *, is_done: bool = False) -> None:
        if member.state is not _Phase.GONE:
            member.state = _Phase.GONE
            self._launcher.dismiss(member.slot, is_done=is_done)
