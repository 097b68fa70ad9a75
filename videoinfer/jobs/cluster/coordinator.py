"""A job's coordinator: it has workers load models, assigns sources, and replaces the dead."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...config import RunConfig
from ...errors import DeviceError, describe_error
from ...graph.builder import Graph
from ...sources.spec import SourceSpec
from ..checkpoint_store import SourceEntry
from . import messages as m
from .sizing import workers_worth_loading
from .supervisor import AWAITED_SECONDS, Phase, Supervisor, WorkerSlot
from .work_queue import WorkQueue

log = logging.getLogger(__name__)

# A worker loads the models of so many different graphs before it is given any source.
_MAX_SAMPLES = 256
_DEVICE_FAULTS = DeviceError, MemoryError


@dataclass(eq=False)
class _Slot(WorkerSlot):
    """A worker's place, with how many files it reads at once and those that it has finished."""

    places: int = 1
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


class Coordinator(Supervisor[_Slot]):
    """Runs a job's workers. Call `describe`, then `begin`, then `step` while `is_running`.

    For one thread, apart from `stop`.

    Args:
        automatic: Keep only the workers that fit on their GPUs, and would be ready in time to help.

    Attributes:
        statuses: The last of each worker that there has been.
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
        super().__init__(launcher)
        self.statuses: dict[tuple[int, int], m.WorkerStatus] = {}
        self._writes = writes
        self._make_graph, self._config = make_graph, replace(config, cores=launcher.cores)
        self._queue: WorkQueue | None = None
        self._entries: Mapping[str, SourceEntry] = {}
        self._samples: list[SourceSpec] = []
        self._answer: m.Described | None = None
        self._model_names: dict[str, str] = {}
        self._automatic = automatic
        self._cameras, self._has_files = 0, False
        self._measured_devices: set[str] = set()
        self._warnings: list[str] = []
        self._awaited_until = time.monotonic() + AWAITED_SECONDS
        for slot, device in enumerate(launcher.devices):
            self._launch(_Slot(slot, device))

    def _launch(self, member: _Slot) -> None:
        config, member.finished = replace(self._config, device=member.device), []
        self._start(member, m.Open(self._make_graph, config, Path.cwd(), self._writes))

    def describe(self, sources: Sequence[SourceSpec], strictly: bool = True) -> m.Described:
        """One worker loads the models, so that a cache is filled and a mistake is told once."""
        self._answer = None
        self._cameras = max(self._cameras, sum(source.is_live for source in sources))
        self._has_files |= not all(source.is_live for source in sources)
        while True:
            if self.failure:
                raise self.failure
            if self._answer:
                return self._answer
            if not self._in(Phase.LOADING):
                for member in (self._in(Phase.READY) or self._in(Phase.OPEN))[:1]:
                    self._load(member, sources, strictly)
            self.step(lambda events: None)

    def _load(self, member: _Slot, sources: Sequence[SourceSpec], strictly: bool) -> None:
        cameras = math.ceil(self._cameras / len(set(self._launcher.devices)))
        member.state = Phase.LOADING
        member.commands.append(
            m.Describe(sources, strictly, self._model_names, cameras, self._has_files)
        )

    def begin(self, sources: Sequence[SourceSpec], entries: Mapping[str, SourceEntry]) -> None:
        """`entries` say where each source goes on. The caller keeps them up to date."""
        self._queue, self._entries = WorkQueue(sources), entries
        by_graph = {entries[source.name].graph: source for source in sources}
        self._samples = list(by_graph.values())[:_MAX_SAMPLES]
        usable = [*self._in(Phase.READY), *self._in(Phase.OPEN, Phase.STARTING)]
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
        others = self._members.values() if ":" in member.device else []
        return [
            other
            for other in others
            if other.device == member.device and other is not member and other.state != Phase.GONE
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
        return all(other.state is not Phase.LOADING for other in self._neighbours(member))

    def step(self, handle: Callable[[list[CoordinatorEvent]], None]) -> None:
        """Wait a moment for events. `handle` must have stored any entries when it returns."""
        # Held back at first: if no worker can load the models, one error says it all.
        while self._warnings and self._queue is not None:
            log.warning("%s", self._warnings.pop(0))
        events: list[CoordinatorEvent] = []
        for member, event in self._exchange(is_over=self._queue is not None and not self._queue):
            events += self._handle(member, event)
        try:
            handle(events)
        except Exception as error:
            # No worker may be told that its entries are safe.
            self.fail(error)
            for member in self._members.values():
                self._dismiss(member)

    def _instruct(self, member: _Slot) -> None:
        if not (queue := self._queue):
            return
        if member.state is Phase.OPEN and self._may_load(member):
            self._load(member, self._samples, True)
        elif member.state is Phase.READY:
            awaited = [Phase.STARTING] * (time.monotonic() < self._awaited_until)
            workers = len(self._in(Phase.OPEN, Phase.LOADING, Phase.READY, *awaited))
            assigned = queue.assign(member.slot, member.places, workers)
            neighbours = (other.slot for other in self._neighbours(member))
            member.commands.append(m.DecoderDemand(queue.decoder_demand(neighbours)))
            if assigned:
                entries = [self._entries[source.name] for source in assigned]
                member.commands.append(m.Take(assigned, entries))

    def _handle(self, member: _Slot, event: m.Event | m.Death) -> list[CoordinatorEvent]:
        queue, slot = self._queue, member.slot
        match event:
            case m.Death():
                return self._replace(member, event.cause)
            case m.Opened():
                member.state = Phase.OPEN
            case m.Described():
                member.state, member.places, member.false_starts = Phase.READY, event.places, 0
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

    def _replace(self, member: _Slot, cause: str) -> list[CoordinatorEvent]:
        if self.is_stopped:
            # A signal to the whole group may have done it, so no source is to blame.
            self._dismiss(member)
            return [WorkerLost(cause, [], [], member.finished)]
        again, given_up = ([], []) if self._queue is None else self._queue.lose(member.slot)
        lost = WorkerLost(cause, again, given_up, member.finished)
        if again:
            log.warning("A worker died (%s). Its %d source(s) go on.", cause, len(again))
        if member.false_starts > 1:
            self._drop(member, DeviceError(f"a worker died twice as it started ({cause})"))
        else:
            self._launch(member)
        return [lost]

    def _drop(self, member: _Slot, error: Exception) -> None:
        """It cannot load the models. At first, that means that none on its device can."""
        self._dismiss(member)
        if self._queue is None:
            # Another GPU may have the memory that this one lacks.
            is_local = ":" in member.device and isinstance(error, _DEVICE_FAULTS)
            for other in self._neighbours(member) if is_local else self._members.values():
                self._dismiss(other)
        if self.is_running:
            reason = describe_error(error)
            self._warnings.append(f"Going on without a worker on {member.device}: {reason}")
        else:
            self.fail(error)
