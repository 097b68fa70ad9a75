"""A live source in a pipeline: it never waits, and drops what it cannot get through in time."""

import logging
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from ..analytics.counting import CountOptions
from ..errors import CopyForbidden, SourceError
from ..frames import Picture
from ..graph.batch import FrameBatch
from ..graph.executor import InFlight
from ..graph.plan import CompiledGraph, ExecutionPlan
from ..media.decode.live.packets import MAX_DELAY_SECONDS
from ..media.decode.live.reader import LiveFrame, LiveReader
from ..media.decode.watched import WatchLog
from ..overlay.regions import Box
from ..results import Result
from ..sinks.base import ResultBatch
from ..sinks.clips import ClipSink
from ..sinks.history import CameraHistory
from ..sources.spec import SourceSpec
from ..stats import STOPPED, SourceStats
from ..util.local_cameras import is_local_camera
from ..util.urls import redact
from .admission import Admission
from .source import RuntimeContext, Source

log = logging.getLogger(__name__)

_OVERLOAD_SECONDS = 1.0
# Well before frames are dropped, and well above a decode and a tick of the muxer.
_BEHIND_SECONDS = MAX_DELAY_SECONDS / 4
# While an earlier graph empties, a frame may wait so many times MAX_DELAY_SECONDS.
_HELD_DELAYS = 4
_MAX_FRAMES_PER_TURN = 16
_RATE_SECONDS = 2.0
# A rule that fails only on its first frames is not taken for broken.
_MIN_FAILURES, _MIN_FAILING_SECONDS = 3, 1.0
# How many frames may wait for a clip to be written without holding up later ones.
_MAX_SET_ASIDE, _MAX_SET_ASIDE_PICTURES = 256, 16
LATENCY_BOUNDS = (0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 1, 2, 5)


class LatencyHistogram:
    """Live frames' times from arrival to result: a count for each bound, and one for the rest."""

    def __init__(self) -> None:
        self.counts = [0] * (len(LATENCY_BOUNDS) + 1)
        self.total_seconds = self.worst_seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(LATENCY_BOUNDS, seconds)] += 1
        self.total_seconds += seconds
        if seconds > self.worst_seconds:
            self.worst_seconds = seconds


def latency_figures(parts: Sequence[LatencyHistogram]) -> dict[str, float] | None:
    """Of all together. Each percentile is the bound of its bucket, so it errs on the high side."""
    below = list(accumulate(map(sum, zip(*(part.counts for part in parts), strict=True))))
    if not any(below):
        return None
    worst = max(part.worst_seconds for part in parts)
    bounds = [*(min(bound, worst) for bound in LATENCY_BOUNDS), worst]
    figures = {f"p{rank}": bounds[bisect_left(below, below[-1] * rank / 100)] for rank in (50, 99)}
    figures |= {"mean": sum(part.total_seconds for part in parts) / below[-1], "max": worst}
    return {name: round(seconds, 4) for name, seconds in figures.items()}


def _every_frame(number: int) -> bool:
    return True


class Snapshot(NamedTuple):
    """A frame and its result, with the labels that must be pixelated in it, and where."""

    picture: Picture
    result: Result
    labels: frozenset[str]
    covered: list[Box]


class LiveBatch(FrameBatch):
    """A live source's frames, with when each was due, and the admission that let them in."""

    is_live = True
    dues: list[float]
    admission: Admission
    is_set_aside = False
    snapshot: tuple[Future[Snapshot], Picture] | None = None


class LiveSource(Source):
    """A camera, or a file that plays as one.

    Attributes:
        good_revision: The last revision of the graph under which a frame has not failed.
    """

    def __init__(
        self,
        spec: SourceSpec,
        graph: CompiledGraph,
        context: RuntimeContext,
        history: CameraHistory,
        awaits_device: bool,
    ) -> None:
        super().__init__(spec, replace(graph, history=history), context)
        # A local camera's packets are raw frames or JPEGs: too large to keep, and no use in an MP4.
        self.has_packets = not is_local_camera(spec.location)
        # With the totals as of the last change of graph.
        self._carried = history
        # Its lines and zones are known even if it never connects.
        self._totals = self._current_plan().totals(), 0
        self.good_revision = self._proven_revision = -1
        # The revision of the latest frames, and the times of those that have failed in a row.
        self._failing: tuple[int, list[float]] = -1, []
        self._failure = -1, ""
        self.latencies = LatencyHistogram()
        # The first goes from a decode thread to the muxer, and the second back.
        self._unadmitted: deque[LiveFrame] = deque()
        self._admitted: deque[tuple[list[LiveFrame], ExecutionPlan, Admission, float]] = deque()
        # So many frames for that plan, until the tick is over.
        self._offered: tuple[ExecutionPlan, int] | None = None
        self._unwanted = 0
        self._watch_log = WatchLog()
        self._fault: str | None = None
        # The reader has given its last frame, and then the muxer has taken that.
        self._is_read = self._is_drained = self._was_held = False
        # Freeing a frame gives up the GIL, so it is left to the next turn and not to an inference
        # thread, which has many sources waiting. Each entry has `entered` as it was then.
        self._pictures_to_free: deque[tuple[int, list[Picture]]] = deque()
        self._overloaded_until = self._waited_seconds = 0.0
        self._reconnects = self._loops = 0
        # Frames that gave up their admission to wait for a clip, and those that have since gone on.
        self._set_aside = self._taken_back = 0
        self._snapshot: Future[Snapshot] | None = None
        self._last_labels: frozenset[str] = frozenset()
        self._rate_marks = [(time.monotonic(), 0)] * 2
        self.window, self._muxer = context.admission.source_window(), context.muxer
        self._graph_executor = self._running_executor()
        self._muxer.start()
        timer, loop = context.timer, spec.pace == "loop"
        self.reader = LiveReader(
            spec.location,
            context.decoding,
            on_ready=self.wake,
            timer=timer,
            loop=loop,
            awaits_device=awaits_device,
        )
        self.status = "running"
        self.start()

    def has_more(self) -> bool:
        return self.reader.pending

    # On a decode thread.

    def take_turn(self) -> bool:
        reader = self.reader
        while self._pictures_to_free and self._pictures_to_free[0][0] <= self.consumed:
            self._pictures_to_free.popleft()
        while self._admitted:
            self._graph_executor.enter(*self._batch(*self._admitted[0]))
            self._admitted.popleft()
        self._graph_executor.resume()
        if self._is_drained and not self._admitted:
            reader.close()
            self._end(self._fault or reader.message, finished=not self._fault)
            return False
        try:
            self._read()
        except (SourceError, CopyForbidden) as error:
            self._fail(str(error))
        for text in reader.notices:
            self.notice(text)
        self._is_read = reader.ended
        if self._unadmitted or self._is_read:
            self._muxer.notify(self)
        return True

    def _read(self) -> None:
        wants: Callable[[int], bool] = _every_frame
        if selector := self._current_plan().selector:
            # Under overload, results come before the frames that only a video needs.
            is_overloaded = time.monotonic() < self._overloaded_until
            wants = selector.is_due if is_overloaded else selector.wants
        self.reader.sequencer.tap = self.packet_tap
        skips = selector or self._context.decoding.sampling
        self.reader.sequencer.watch_log = self._watch_log if skips else None
        for frame in self.reader.take(wants, _MAX_FRAMES_PER_TURN):
            frame.picture = self._on_device(frame.picture, self.reader.sequencer.software_reason)
            self._unadmitted.append(frame)

    def _fail(self, fault: str) -> None:
        self._fault = self._fault or fault
        self.reader.stop()
        self.wake()

    # On the muxer's thread.

    def offer(self, now: float) -> int | None:
        """The frame policy: the only place where a decoded frame is dropped before the graph."""
        frames, is_read = self._unadmitted, self._is_read
        self._offered = None
        if not frames or self.finalized or self._fault:
            if is_read:
                frames.clear()
                self._is_drained = True
                self.wake()
            return None
        plan = self._current_plan()
        # Muxed steps cannot wait in the source's executor, so the frames wait here for its last.
        is_held = plan.muxed_steps and (
            self._admitted or self._graph_executor.holds_other_than(plan)
        )
        max_delay = MAX_DELAY_SECONDS * (_HELD_DELAYS if is_held or self._was_held else 1)
        self._was_held = bool(is_held)
        while frames and now - frames[0].due > max_delay:
            self._drop_oldest(1, overloaded_at=now)
        while frames and plan.selector and not plan.selector.wants(frames[0].number):
            # It was chosen for a graph that has since been replaced.
            frames.popleft()
            self._unwanted += 1
        try:
            can_enter = frames and not is_held and self._is_prepared(plan)
            return self._count_alike(plan) if can_enter else 0
        except SourceError as error:
            self._fail(str(error))
            return 0

    def _count_alike(self, plan: ExecutionPlan) -> int:
        """How many of the first frames can be one batch."""
        frames, count = self._unadmitted, 1
        kind = frames[0].loops, frames[0].picture.format
        while count < len(frames) and (frames[count].loops, frames[count].picture.format) == kind:
            if plan.selector and not plan.selector.wants(frames[count].number):
                break
            count += 1
        self._offered = plan, count
        return count

    def accept(self, admission: Admission, now: float) -> InFlight | None:
        assert self._offered
        frames, (plan, offered), self._offered = self._unadmitted, self._offered, None
        if now < self._overloaded_until and (older := offered - admission.frames):
            # Under lasting overload the older frames would only add delay.
            self._drop_oldest(older, overloaded_at=now)
        admitted = [frames.popleft() for _ in range(admission.frames)]
        self._waited_seconds = now - admitted[0].due
        if frames or self._is_read:
            self._muxer.notify(self)
        is_due = plan.selector.is_due if plan.selector else _every_frame
        if plan.muxed_steps and any(is_due(frame.number) for frame in admitted):
            return self._graph_executor.park(*self._batch(admitted, plan, admission, now))
        # Its first step may be slow, or a user's own, so it runs on a decode thread.
        self._admitted.append((admitted, plan, admission, now))
        self.wake()
        return None

    def _drop_oldest(self, count: int, overloaded_at: float | None = None) -> None:
        for _ in range(count):
            self._unadmitted.popleft()
        self.refused += count
        if overloaded_at:
            self._overloaded_until = overloaded_at + _OVERLOAD_SECONDS

    def _is_prepared(self, plan: ExecutionPlan) -> bool:
        """Whether the models are ready for the first frame that waits."""
        format = self._unadmitted[0].picture.format
        try:
            return self._models_ready(plan, format)
        except Exception as error:
            size = f"{format.width}x{format.height}"
            raise SourceError(f"a model cannot be made ready for {size}: {error}") from error

    def _batch(
        self, frames: list[LiveFrame], plan: ExecutionPlan, admission: Admission, now: float
    ) -> tuple[LiveBatch, ExecutionPlan]:
        numbers, times = [f.number for f in frames], [f.seconds for f in frames]
        pictures = [f.picture for f in frames]
        batch = LiveBatch(self.name, numbers, times, pictures, self._context.device)
        batch.decoded_wall_times = [f.wall_time for f in frames]
        batch.dues, batch.admission, batch.entered_at = [f.due for f in frames], admission, now
        self._select(batch, plan)
        if frames[-1].watched:
            spans = [frame.watched for frame in frames]
            batch.watched = self._watch_log.for_records(spans, batch.places, is_live=True)
        self._pictures_to_free.append((self.entered, pictures))
        if batch.places:
            if wanted := self._snapshot:
                self._snapshot, batch.snapshot = None, (wanted, pictures[batch.places[-1]])
            reconnects, loops = self.reader.reconnects, frames[0].loops
            batch.follows_cut = loops != self._loops
            batch.follows_outage = reconnects != self._reconnects or batch.follows_cut
            self._reconnects, self._loops = reconnects, loops
        return batch, plan

    # Out of the graph, and in the consumer loop.

    def _complete(self, batch: FrameBatch, plan: ExecutionPlan) -> None:
        assert isinstance(batch, LiveBatch)
        results = batch.results
        if results.extras and self._failure[0] != results.revision:
            self._tell_of_failure(results)
        if self._proven_revision != results.revision:
            self._judge_revision(results, plan)
        if batch.snapshot:
            (future, picture), batch.snapshot = batch.snapshot, None
            if future.set_running_or_notify_cancel():
                labels = plan.pixelation.snapshot_labels
                covered = batch.regions[batch.places[-1]].boxes(labels) if labels else []
                result = results.result(len(results.frames) - 1)
                future.set_result(Snapshot(picture, result, labels, covered))

    def _tell_of_failure(self, results: ResultBatch) -> None:
        """Once for each graph, since a live source may never end and be summed up."""
        for index in results.extras:
            if error := results.error(index):
                self._failure = results.revision, f"frame {results.frames[index]} failed: {error}"
                log.warning("%s: %s", self.name, self._failure[1])
                return

    def _judge_revision(self, results: ResultBatch, plan: ExecutionPlan) -> None:
        if not all(map(results.error, range(len(results.frames)))):
            self.good_revision, self._failing = results.revision, (results.revision, [])
            # An empty scene does not try what a reloaded rule does with objects.
            if len(results.objects) or not (plan.detectors and results.revision):
                self._proven_revision = results.revision
        elif results.frames:
            times = self._failing[1] if self._failing[0] == results.revision else []
            times = [*times, *results.times]
            self._failing = results.revision, times[:_MIN_FAILURES] + times[_MIN_FAILURES:][-1:]

    def lasting_failure(self, revision: int) -> str | None:
        """The first error under that graph, if it is unproven and has failed for a while."""
        failing, times = self._failing
        is_lasting = len(times) >= _MIN_FAILURES and times[-1] - times[0] >= _MIN_FAILING_SECONDS
        is_unproven = self._proven_revision < failing == revision
        return self._failure[1] if is_lasting and is_unproven else None

    def _output(self, batch: FrameBatch, plan: ExecutionPlan) -> None:
        """An event waits until its clip is on disk, which must cost the camera no frame."""
        if ClipSink in plan.outputs and (batch.extras or (self._sinks and self._sinks.is_ready())):
            assert isinstance(batch, LiveBatch)
            limit = _MAX_SET_ASIDE_PICTURES if batch.keeps_pictures else _MAX_SET_ASIDE
            if self._set_aside - self._taken_back < limit:
                batch.is_set_aside = True
                self._set_aside += batch.admission.frames
                self._release_admission(batch, time.monotonic())
        super()._output(batch, plan)

    def _release_admission(self, batch: LiveBatch, now: float) -> None:
        seconds, fixed = now - batch.entered_at, sum(batch.fixed_seconds.values())
        self._context.admission.release(self.window, batch.admission, seconds, fixed)

    def _return_credits(self, batch: FrameBatch | None, now: float) -> None:
        if isinstance(batch, LiveBatch):
            if batch.is_set_aside:
                self._taken_back += batch.admission.frames
            else:
                self._release_admission(batch, now)
            if not self.finalized:
                for due in batch.dues:
                    self.latencies.add(now - due)
            if now - self._rate_marks[1][0] > _RATE_SECONDS:
                self._rate_marks = [self._rate_marks[1], (now, self.processed)]
        else:
            self._context.admission.leave(self.window)

    def snapshot(self) -> Future[Snapshot]:
        """The next frame that enters the graph, on the pipeline's device, and its result.

        Callers at the same time get the same future. It stays open while no frame comes.
        """
        future = self._snapshot
        if future is None or future.cancelled():
            future = self._snapshot = Future()
        return future

    @property
    def snapshot_labels(self) -> frozenset[str]:
        """Those that its present graph covers in snapshots."""
        return self._plan.pixelation.snapshot_labels if self._plan else self._last_labels

    def prepare_for(self, graph: CompiledGraph) -> None:
        if known := self._readiness:
            sizes = ExecutionPlan(graph).input_sizes(known[1])
            for future in self._context.store.ready(sizes, eagerly=True):
                future.result()

    def change_graph(self, graph: CompiledGraph) -> None:
        # So that a line which one graph drops, and a later one has again, keeps its totals.
        self._carried = deepcopy(self._carried)
        self._carried.note_totals(*self._totals)
        # New params may have mended it, and they bring no new revision.
        self._failure = -1, ""
        super().change_graph(replace(graph, history=self._carried))

    def cancel(self, reason: str) -> None:
        self.finalize()
        self.reader.stop()
        self.wake()

    def close_input(self) -> None:
        self.reader.close()

    def finalize(self, interruption: str | None = None) -> None:
        """Being stopped is how a live source ends, and no fault."""
        if not self.finalized:
            self.message = self.message or self.reader.message
            if not self.message and not self.consumed:
                self.message = "it gave no frame"
            super().finalize(None if interruption == STOPPED else interruption)

    def release(self) -> None:
        self._last_labels = self.snapshot_labels
        super().release()
        self._offered = self.reader.sequencer.tap = None
        self._unadmitted.clear()
        self._admitted.clear()
        self._pictures_to_free.clear()

    @property
    def state(self) -> str:
        """One of connecting, running, reconnecting and ended."""
        return "ended" if self.finalized else self.reader.state

    @property
    def frame_seconds(self) -> float:
        return self.reader.sequencer.frame_seconds

    @property
    def queued(self) -> int:
        """Packets and frames that have yet to enter the graph."""
        return self.reader.queued + len(self._unadmitted)

    @property
    def is_behind(self) -> bool:
        """Whether this process is slow to get its frames from their arrival into the graph."""
        return self._waited_seconds > _BEHIND_SECONDS or time.monotonic() < self._overloaded_until

    @property
    def rate(self) -> float:
        """Frames processed in a second, over the last few."""
        since, before = self._rate_marks[0]
        seconds = time.monotonic() - since
        return 0.0 if self.finalized else (self.processed - before) / max(seconds, 1e-3)

    def _counts(self) -> dict[CountOptions, dict[str, float]]:
        """Those of its present graph, which has had no frame if the camera is down."""
        consumed, plan = super()._counts(), self._plan
        if not plan:
            return consumed
        return {own.options: consumed.get(own.options) or own.at(0) for own in plan.totals()}

    def stats(self) -> SourceStats:
        reader, decoded, stats = self.reader, self.reader.sequencer, super().stats()
        # The parts before the whole, which a decoder may be raising meanwhile.
        stats.failed = self._counters.failed + decoded.failed
        stats.skipped += decoded.skipped + self._unwanted
        stats.dropped, stats.frames = self.refused + decoded.dropped, decoded.frames
        graph, (revision, failure) = self.graph, self._failure
        if self.finalized:
            stats.dropped = stats.frames - stats.processed - stats.skipped - stats.failed
        else:
            is_current = graph and graph.revision == revision
            stats.message = self._full_message(reader.message or (failure if is_current else None))
        stats.decoder = decoded.decoder
        stats.software_reason = decoded.software_reason or self._context.software_reason
        stats.url, stats.state = redact(str(self.spec.location)), self.state
        stats.reconnects, stats.processed_per_second = reader.reconnects, round(self.rate, 1)
        stats.latency_seconds = latency_figures([self.latencies])
        return self.history.report.merge(stats)
