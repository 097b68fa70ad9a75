"""A job's coordinator: it has workers load models, assigns sources, and replaces the dead.

Note [Loading side by side]: a job cannot begin before all of its models have been loaded, since
they are part of its fingerprints. If its sources differ in their models, each worker loads those of
a share, and is then their home in the `WorkQueue`. If not, all load the same, and the job begins
when the first has. On a GPU with little memory one goes first and alone, to learn how many fit.
"""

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
from ...models.settings import ModelSpec
from ...runtime.model_names import ModelNames
from ...sources.spec import SourceSpec
from ..checkpoint_store import SourceEntry
from ..index_plan import IndexUse
from . import messages as m
from .model_placement import ModelFiles, files_of, models_of, name_models, place_sources
from .sizing import workers_worth_loading
from .supervisor import AWAITED_SECONDS, Phase, Supervisor, WorkerSlot
from .work_queue import WorkQueue

log = logging.getLogger(__name__)

# A worker loads the models of so many different graphs before it is given any source.
_MAX_SAMPLES = 256
# Finding the models of more sources than this could take longer than loading them.
_MAX_PLACED = 1024
# With so much free memory for each, a GPU's workers load before it is known how many fit.
_AMPLE_BYTES = 8 * 2**30
_DEVICE_FAULTS = DeviceError, MemoryError


@dataclass(eq=False)
class _Slot(WorkerSlot):
    """The place of a job's worker.

    Attributes:
        share: The sources whose fingerprints are awaited from it.
        places: How many files it reads at once.
    """

    share: Sequence[SourceSpec] = ()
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
        publishes: Whether a graph that has been described has a broker.
        index_uses: As in `JobPipeline`, for the graphs that have been described.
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
        self._automatic = automatic
        self.publishes = False
        self.index_uses: dict[str, IndexUse] = {}
        # By source, once it has been described.
        self._graphs: dict[str, str] = {}
        self._homes: dict[str, int] = {}
        self._shares: list[Sequence[SourceSpec]] = []
        self._samples: list[SourceSpec] = []
        self._names, self._models = ModelNames(), list[list[ModelSpec]]()
        self._model_count, self._cameras, self._has_files = 0, 0, False
        self._measured_devices: set[str] = set()
        self._ample_devices = {device for device in launcher.devices if ":" not in device}
        self._warnings: dict[str, None] = {}
        self._awaited_until = time.monotonic() + AWAITED_SECONDS
        for slot, device in enumerate(launcher.devices):
            self._launch(_Slot(slot, device))

    def _launch(self, member: _Slot) -> None:
        config, member.finished = replace(self._config, device=member.device), []
        measures = member.slot == self._launcher.devices.index(member.device)
        # Not again after a death, which a file may have caused that must then take the blame.
        early = measures and not member.lives
        self._start(
            member, m.Open(self._make_graph, config, Path.cwd(), self._writes, measures, early)
        )

    def describe(self, sources: Sequence[SourceSpec], strictly: bool = True) -> list[str]:
        """Their graphs' fingerprints. See `GraphsOf`, and Note [Loading side by side]."""
        self._cameras = max(self._cameras, sum(source.is_live for source in sources))
        self._has_files |= not all(source.is_live for source in sources)
        files = self._model_files(sources) if strictly else {}
        self._graphs, self._shares = {}, self._divide(sources, files)
        is_divided = len(self._shares) > 1
        while len(self._graphs) < len(sources):
            for member in [*self._in(Phase.READY), *self._in(Phase.OPEN)]:
                if member.state is Phase.OPEN and not self._may_load(member):
                    continue
                if self._shares:
                    member.share = self._shares.pop(0)
                    self._load(member, member.share, strictly)
                    if is_divided:
                        self._homes |= {source.name: member.slot for source in member.share}
                elif member.state is Phase.OPEN and len(set(files.values())) == 1:
                    self._load(member, sources[:1], strictly)
            self._await_events()
        return [self._graphs[source.name] for source in sources]

    def _await_events(self) -> None:
        self.step(lambda events: None)
        if self.failure:
            raise self.failure

    def _model_files(self, sources: Sequence[SourceSpec]) -> dict[str, ModelFiles]:
        """By source, if they are worth knowing. The models are also given their names."""
        if len(self._members) == 1 or not 0 < len(sources) <= _MAX_PLACED:
            return {}
        graph = self._make_graph()
        models = {source.name: models_of(graph, source) for source in sources}
        name_models(self._names, models.values(), self._models)
        self._models += models.values()
        return {name: files_of(own) for name, own in models.items()}

    def _divide(
        self, sources: Sequence[SourceSpec], files: Mapping[str, ModelFiles]
    ) -> list[Sequence[SourceSpec]]:
        if len(set(files.values())) < 2:
            return [sources] if sources else []
        first = self._members[0]
        while first.state is Phase.STARTING and first.device not in self._ample_devices:
            self._await_events()
        if first.device not in self._ample_devices:
            return [sources]
        workers = [member for member in self._members.values() if member.state is not Phase.GONE]
        by_name = {source.name: source for source in sources}
        placed = place_sources(files, [()] * len(workers))
        return [[by_name[name] for name in names] for names in placed if names]

    def _load(self, member: _Slot, sources: Sequence[SourceSpec], strictly: bool) -> None:
        cameras = math.ceil(self._cameras / len(set(self._launcher.devices)))
        member.state = Phase.LOADING
        member.commands.append(
            m.Describe(sources, strictly, self._names.by_file, cameras, self._has_files)
        )

    def begin(self, sources: Sequence[SourceSpec], entries: Mapping[str, SourceEntry]) -> None:
        """`entries` say where each source goes on. The caller keeps them up to date."""
        usable = [*self._in(Phase.READY), *self._in(Phase.LOADING, Phase.OPEN, Phase.STARTING)]
        max_each = len(usable)
        if self._automatic and not self._homes:
            gpus = len({member.device for member in usable})
            max_each = workers_worth_loading(sources, gpus, self._model_count)
        kept = Counter[str]()
        for member in usable:
            if kept[member.device] < max_each and kept.total() < max(len(sources), 1):
                kept[member.device] += 1
            else:
                self._dismiss(member)
        self._queue, self._entries = WorkQueue(sources, self._homes), entries
        by_graph = {(self._homes.get(s.name), entries[s.name].graph): s for s in sources}
        self._samples = list(by_graph.values())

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
        if member.device in self._measured_devices | self._ample_devices:
            return True
        return all(other.state is not Phase.LOADING for other in self._neighbours(member))

    def step(self, handle: Callable[[list[CoordinatorEvent]], None]) -> None:
        """Wait a moment for events. `handle` must have stored any entries when it returns."""
        # Held back at first: if no worker can load the models, one error says it all.
        if self._queue is not None:
            for warning in self._warnings:
                log.warning("%s", warning)
            self._warnings.clear()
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
            own = [s for s in self._samples if self._homes.get(s.name, member.slot) == member.slot]
            self._load(member, own[:_MAX_SAMPLES], True)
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
            case m.Opened(free_bytes):
                member.state = Phase.OPEN
                if (free_bytes or 0) >= _AMPLE_BYTES * (1 + len(self._neighbours(member))):
                    self._ample_devices.add(member.device)
            case m.Described():
                member.state, member.places, member.false_starts = Phase.READY, event.places, 0
                self._graphs.update(zip((s.name for s in member.share), event.graphs, strict=False))
                member.share, self._model_count = (), max(self._model_count, event.models)
                self._names.by_file = event.model_names | self._names.by_file
                self.publishes |= event.publishes
                self.index_uses.update(event.index_uses)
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
        self._return_share(member)
        if last := self.statuses.get((member.slot, member.lives - 1)):
            last.summary = last.summary.after_death()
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
        """It cannot load the models. At first, that means that the others cannot either."""
        self._dismiss(member)
        if self._queue is None:
            others = list(self._members.values())
            if ":" in member.device and isinstance(error, _DEVICE_FAULTS):
                # Another GPU may have the memory that this one lacks, or a neighbour have taken it.
                others = self._neighbours(member)
                others *= not any(other.state in (Phase.LOADING, Phase.READY) for other in others)
            for other in others:
                self._dismiss(other)
        if self.is_running:
            reason = describe_error(error)
            self._warnings[f"Going on without a worker on {member.device}: {reason}"] = None
        else:
            self.fail(error)

    def _return_share(self, member: _Slot) -> None:
        if member.share:
            self._shares.append(member.share)
            member.share = ()

    def _dismiss(self, member: _Slot, *, is_done: bool = False) -> None:
        if member.state is not Phase.GONE:
            self._return_share(member)
            self._homes = {name: slot for name, slot in self._homes.items() if slot != member.slot}
            if self._queue is not None:
                self._queue.dismiss(member.slot)
        super()._dismiss(member, is_done=is_done)
