"""A live source in a pipeline: it never waits, and drops what it cannot get through in time."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from ..errors import CopyForbidden, SourceError
from ..frames import Picture, PictureFormat
from ..graph.nodes import snapshot_labels
from ..media.decode.live import LiveFrame, LiveReader
from ..overlay.regions import Box
from ..results import Result
from ..sinks.base import ResultBatch
from ..sources.spec import SourceSpec
from ..util.urls import redact
from .admission import Admission
from .blueprint import CompiledGraph
from .flow import Passage
from .history import CameraHistory
from .latency import Latencies
from .live_pool import LivePool
from .plan import ExecutionPlan
from .source import STOPPED, Delivery, RuntimeContext, Source

log = logging.getLogger(__name__)

# A frame that has had to wait is dropped at this age. See Note [Delay under overload].
_PATIENCE_SECONDS = 0.25
_OVERLOAD_SECONDS = 1.0
_MAX_FRAMES_A_TURN = 16
_RATE_SECONDS = 2.0
# A rule may trip over its first frames alone.
_MIN_FAILURES, _MIN_FAILING_SECONDS = 3, 1.0

# With the labels that are pixelated in it, and where.
Snapshot = tuple[Picture, Result, frozenset[str], list[Box]]


@dataclass(slots=True, eq=False)
class _Ticket:
    """Travels with a burst."""

    dues: list[float]
    admission: Admission
    entered_at: float
    snapshot: tuple[Future[Snapshot], Picture] | None = None


class LiveSource(Source):
    """A camera, or a file that plays as one.

    Attributes:
        earlier: What the runs before this one have counted.
        good_revision: The last revision of the graph under which a frame has not failed.
    """

    def __init__(
        self,
        source: SourceSpec,
        blueprint: CompiledGraph,
        shared: RuntimeContext,
        pool: LivePool,
        earlier: CameraHistory,
    ) -> None:
        super().__init__(source, replace(blueprint, history=earlier), shared)
        self.earlier = self._history = earlier
        if earlier.totals:
            self._tallied = self._current_plan().tallies(), 0
        self.good_revision = self._proven_revision = -1
        # The revision of the latest frames, and the times of those that have failed in a row.
        self._failing: tuple[int, list[float]] = -1, []
        self.latencies = Latencies()
        self.snapshot_labels = snapshot_labels(blueprint.nodes)
        self._pool = pool
        self._at_door: deque[LiveFrame] = deque()
        # Freeing a frame gives up the GIL, so it is left to the next turn and not to a worker,
        # which has a whole batch of sources waiting. Each entry has `entered` as it was then.
        self._lent: deque[tuple[int, list[Picture]]] = deque()
        self._overloaded_until = 0.0
        self._reconnects = self._loops = 0
        self._failure = -1, ""
        self._woken = False
        # Held from when a turn is scheduled until it is over, and for good after the last.
        self._busy = threading.Lock()
        self._busy.acquire()
        self._snapshot: Future[Snapshot] | None = None
        self._preparing: tuple[ExecutionPlan, PictureFormat, list[Future[None]]] | None = None
        self._rate_marks = [(time.monotonic(), 0)] * 2
        self._place = pool.door.join(self.wake)
        self._feed = LiveReader(
            source.location,
            on_ready=self.wake,
            pacer=pool.pacer,
            loop=source.pace == "loop",
            codec_threads=shared.tuning.codec_threads,
            hardware=shared.decoders,
            untagged=shared.untagged,
            sampling=shared.sampling,
            rate=shared.rate,
        )
        self.status = "running"
        pool.adopt(self._feed)
        pool.schedule(self)

    def wake(self) -> None:
        """Ask for a turn, from any thread."""
        self._woken = True
        if self._busy.acquire(blocking=False):
            self._pool.schedule(self)

    def take_turn(self) -> None:
        self._woken, feed, fault = False, self._feed, None
        while self._lent and self._lent[0][0] <= self.consumed:
            self._lent.popleft()
        try:
            plan = self._current_plan()
            wants = plan.selection.wants
            if plan.videos and time.monotonic() < self._overloaded_until:
                # Results come before the frames that only a video needs.
                wants = plan.selection.is_due
            self._pass_door(feed.take(wants, _MAX_FRAMES_A_TURN), plan)
        except (SourceError, CopyForbidden) as error:
            fault = str(error)
        for text in feed.notices:
            self.notice(text)
        if fault or (feed.ended and (self.settled or not self._at_door)):
            self._pool.door.leave(self._place)
            self._at_door.clear()
            feed.close()
            self._end(fault or feed.message, finished=not fault)
            return
        self._busy.release()
        if self._woken or feed.pending:
            self.wake()

    def _pass_door(self, fresh: list[LiveFrame], plan: ExecutionPlan) -> None:
        frames, door, now = self._at_door, self._pool.door, time.monotonic()
        while frames and now - frames[0].due > _PATIENCE_SECONDS:
            frames.popleft()
            self.turned_away += 1
            self._overloaded_until = now + _OVERLOAD_SECONDS
        if frames and not all(plan.selection.wants(frame.number) for frame in frames):
            # They were chosen for a graph that has since been replaced.
            self.turned_away += len(frames)
            frames.clear()
        frames.extend(fresh)
        is_ready = frames and self._is_prepared(plan, frames[-1].picture.format)
        if is_ready and self._compiles:
            # Frames from before a change of size may still lack their program.
            while len(frames) > 1 and any(
                self._compilations(plan, format) for format in {f.picture.format for f in frames}
            ):
                frames.popleft()
                self.turned_away += 1
        while admission := door.admit(self._place, len(frames) if is_ready else 0):
            count = admission.frames
            # Under lasting overload the older frames would only add delay.
            while len(frames) > count and now < self._overloaded_until:
                frames.popleft()
                self.turned_away += 1
                self._overloaded_until = now + _OVERLOAD_SECONDS
            self._enter([frames.popleft() for _ in range(count)], plan, admission)
            if not frames:
                return

    def _enter(self, admitted: list[LiveFrame], plan: ExecutionPlan, admission: Admission) -> None:
        count = len(admitted)
        try:
            pictures = [self._on_device(f.picture, self._feed.software_reason) for f in admitted]
        except CopyForbidden:
            self._pool.door.release(self._place, count, admission, 0)
            raise
        if count == 1:
            self._send(admitted, pictures, plan, admission)
        else:
            start = 0
            pairs = zip(admitted, pictures, strict=True)
            for _, alike in groupby(pairs, key=lambda pair: (pair[0].loops, pair[1].format)):
                group = [picture for _, picture in alike]
                self._send(admitted[start : start + len(group)], group, plan, admission)
                start += len(group)
        self._lent.append((self.entered, pictures))

    def _send(
        self,
        frames: list[LiveFrame],
        pictures: list[Picture],
        plan: ExecutionPlan,
        admission: Admission,
    ) -> None:
        numbers, times = [f.number for f in frames], [f.seconds for f in frames]
        burst = self._new_burst(plan, numbers, times, pictures)
        burst.given_wall_times = [f.wall_time for f in frames]
        now = time.monotonic()
        ticket = _Ticket([f.due for f in frames], admission, now)
        if burst.places:
            if wanted := self._snapshot:
                self._snapshot, ticket.snapshot = None, (wanted, pictures[burst.places[-1]])
            reconnects, loops = self._feed.reconnects, frames[0].loops
            burst.follows_cut = loops != self._loops
            burst.follows_outage = reconnects != self._reconnects or burst.follows_cut
            self._reconnects, self._loops = reconnects, loops
        self._running_flow().enter(Passage(burst, plan, now, ticket))

    def _is_prepared(self, plan: ExecutionPlan, format: PictureFormat) -> bool:
        """A new input size takes a model seconds to prepare, which no batch must wait for."""
        preparing = self._preparing
        if not preparing or preparing[0] is not plan or preparing[1] is not format:
            futures = self._shared.prepare(plan.input_sizes(format))
            preparing = self._preparing = plan, format, futures
            for future in futures:
                future.add_done_callback(lambda _: self.wake())
        futures = preparing[2]
        while futures and futures[-1].done():
            if error := futures.pop().exception():
                size = f"{format.width}x{format.height}"
                raise SourceError(f"a model cannot be made ready for {size}: {error}") from error
        return not futures

    def _complete(self, delivery: Delivery, passage: Passage) -> None:
        records, ticket = delivery.records, passage.note
        assert records
        delivery.note = ticket
        if records.extras and self._failure[0] != records.revision:
            self._tell_of_failure(records)
        if self._proven_revision != records.revision:
            self._judge_revision(records, passage.plan)
        if ticket.snapshot:
            (future, picture), ticket.snapshot = ticket.snapshot, None
            if future.set_running_or_notify_cancel():
                burst, labels = passage.burst, passage.plan.snapshot_labels
                covered = burst.regions[burst.places[-1]].boxes(labels) if labels else []
                result = records.result(len(records.frames) - 1)
                future.set_result((picture, result, labels, covered))

    def _tell_of_failure(self, records: ResultBatch) -> None:
        """Once for each graph, since a live source may never end and be summed up."""
        for index in records.extras:
            if error := records.error(index):
                self._failure = records.revision, f"frame {records.frames[index]} failed: {error}"
                log.warning("%s: %s", self.name, self._failure[1])
                return

    def _judge_revision(self, records: ResultBatch, plan: ExecutionPlan) -> None:
        if not all(map(records.error, range(len(records.frames)))):
            self.good_revision, self._failing = records.revision, (records.revision, [])
            # An empty scene does not try what a reloaded rule does with objects.
            if len(records.objects) or not (plan.finders and records.revision):
                self._proven_revision = records.revision
        elif records.frames:
            times = self._failing[1] if self._failing[0] == records.revision else []
            times = [*times, *records.times]
            self._failing = records.revision, times[:_MIN_FAILURES] + times[_MIN_FAILURES:][-1:]

    def lasting_failure(self, revision: int) -> str | None:
        """The first error under that graph, if it is unproven and has failed for a while."""
        failing, times = self._failing
        is_lasting = len(times) >= _MIN_FAILURES and times[-1] - times[0] >= _MIN_FAILING_SECONDS
        is_unproven = self._proven_revision < failing == revision
        return self._failure[1] if is_lasting and is_unproven else None

    def return_credits(self, delivery: Delivery, now: float) -> None:
        if ticket := delivery.note:
            seconds = now - ticket.entered_at
            self._pool.door.release(self._place, len(ticket.dues), ticket.admission, seconds)
            if not self.settled:
                for due in ticket.dues:
                    self.latencies.add(now - due)
            if now - self._rate_marks[1][0] > _RATE_SECONDS:
                self._rate_marks = [self._rate_marks[1], (now, self.processed)]

    def snapshot(self) -> Future[Snapshot]:
        """The next frame that enters the graph, on the pipeline's device, and its result.

        Callers at the same time get the same future. It stays open while no frame comes.
        """
        future = self._snapshot
        if future is None or future.cancelled():
            future = self._snapshot = Future()
        return future

    def prepare_for(self, blueprint: CompiledGraph) -> None:
        if preparing := self._preparing:
            for future in self._shared.prepare(ExecutionPlan(blueprint).input_sizes(preparing[1])):
                future.result()

    def change_graph(self, blueprint: CompiledGraph) -> None:
        # So that a line which one graph drops, and a later one has again, keeps its totals.
        self._history = deepcopy(self._history)
        self._history.note_tallies(*self._tallied)
        super().change_graph(replace(blueprint, history=self._history))
        self._preparing, self.snapshot_labels = None, snapshot_labels(blueprint.nodes)

    def cancel(self, reason: str) -> None:
        self.settle(None)
        self._feed.stop()
        self.wake()

    def settle(self, interruption: str | None = None) -> None:
        """Being stopped is how a live source ends, and no fault."""
        if not self.settled:
            self.message = self.message or self._feed.message
            if not self.message and not self.consumed:
                self.message = "it gave no frame"
            super().settle(None if interruption == STOPPED else interruption)

    def release(self) -> None:
        super().release()
        self._at_door.clear()
        self._lent.clear()
        self._preparing = None

    @property
    def state(self) -> str:
        """One of connecting, running, reconnecting and ended."""
        return "ended" if self.settled else self._feed.state

    @property
    def frame_seconds(self) -> float:
        return self._feed.frame_seconds

    @property
    def queued(self) -> int:
        """Packets and frames that have yet to enter the graph."""
        return self._feed.queued + len(self._at_door)

    @property
    def rate(self) -> float:
        """Frames processed in a second, over the last few."""
        since, before = self._rate_marks[0]
        seconds = time.monotonic() - since
        return 0.0 if self.settled else (self.processed - before) / max(seconds, 1e-3)

    def report(self) -> dict[str, Any]:
        feed, settled = self._feed, self.settled
        # The parts before the whole, which a decoder may be raising meanwhile.
        processed, failed = self.processed, self._errors + feed.failed
        skipped = feed.skipped + self.skipped
        dropped, frames = self.turned_away + feed.dropped, feed.frames
        blueprint, (revision, failure) = self.blueprint, self._failure
        failure = failure if blueprint and blueprint.revision == revision else ""
        message = self.message if settled else feed.message or failure or None
        report = super().report() | {
            "message": self._full_message(message),
            "decoder": feed.decoder,
            "software_reason": feed.software_reason or self._shared.software_reason,
            "frames": frames,
            "processed": processed,
            "skipped": skipped,
            "dropped": frames - processed - skipped - failed if settled else dropped,
            "failed": failed,
            "url": redact(str(self.source.location)),
            "state": self.state,
            "reconnects": feed.reconnects,
            "processed_per_second": round(self.rate, 1),
            "latency_seconds": self.latencies.report(),
        }
        return self.earlier.added_to(report)
