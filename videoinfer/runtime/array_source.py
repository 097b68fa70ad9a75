"""A user's own arrays in a pipeline: taken as fast as their results are, and never dropped.

Note [Waiting for each other]: a pixelated frame's result waits for later frames (Note [Looking
ahead]), and an iterable may wait for that result before it gives them. So when it has paused for a
while with nothing else to wait for, the waiting frames are covered as a file's last ones are. If no
frame has got through from one such pause to the next, later pauses are not waited out.
"""

import time

from ..graph.batch import FrameBatch
from ..graph.ops.track import TrackStep
from ..graph.plan import CompiledGraph, ExecutionPlan
from ..media.arrays import ArrayFrame, ArrayReader
from ..media.decode.timestamps import DEFAULT_RATE
from ..sources.spec import SourceSpec
from .file_source import LosslessSource, ReadFrame
from .source import RuntimeContext

FROM_HOST = "arrays are in host memory"
_PAUSE_SECONDS = 1.0
_PAUSED = (
    "its frames paused, so the last ones were pixelated without looking ahead, and whole if the "
    "model had not run since"
)
_ASSUMED_RATE = f"its times assume {DEFAULT_RATE} frames/s: give rate=, or (seconds, image) pairs"


class ArraySource(LosslessSource):
    """The frames of `add_frames`. They take credits as a file's do, but no place among open files.

    A batch is whatever has gathered, so no frame waits for a later one.
    """

    has_packets = False

    def __init__(
        self, spec: SourceSpec, graph: CompiledGraph, context: RuntimeContext, reader: ArrayReader
    ) -> None:
        super().__init__(spec, graph, context)
        self.reader, self.status = reader, "running"
        self._last_seconds: float | None = None
        self._reported_seconds = 0.0, 0.0
        # See Note [Waiting for each other].
        self._active_at = self._alarm_at = 0.0
        self._pause_seconds, self._taken_at_pause = _PAUSE_SECONDS, -1
        reader.start(self.name, self.wake)
        self.start()

    @property
    def frame_seconds(self) -> float:
        return self.reader.frame_seconds

    def is_ready(self) -> bool:
        if self.finalized:
            return True
        if self._awaiting_models:
            return not self._is_compiling
        reader = self.reader
        if not (waiting := reader.waiting):
            return reader.ended or self._has_paused()
        credits = self._context.sizes.credits(reader.frame_bytes)
        return not self._in_flight or self._in_flight + waiting <= credits

    def _has_paused(self) -> bool:
        """See Note [Waiting for each other]. If that may soon be so, the timer wakes it then."""
        if self._in_flight or not self._frames_awaiting_regions:
            return False
        now, due = time.monotonic(), self._active_at + self._pause_seconds
        if self._alarm_at <= now < due:
            self._alarm_at = due
            self._context.timer.call_at(due, self.wake)
        return now >= due

    def _flush_after_pause(self) -> None:
        if self._returned == self._taken_at_pause:
            self._pause_seconds = 0
        self._active_at, self._taken_at_pause = time.monotonic(), self._taken
        self.notice(_PAUSED)
        # Inside the executor, where the pixelator is used.
        self._running_executor().end(self._flush_pixelator)

    def take_turn(self) -> bool:
        reader = self.reader
        # Before the frames are taken, since the last is added before the reader ends.
        has_ended = reader.ended
        if not (has_ended or reader.waiting) and self._has_paused():
            self._flush_after_pause()
        if not (self.finalized or self._awaiting_models):
            self._read(reader.take())
        self._enter_awaiting()
        self._report_seconds()
        if not self.finalized and (self._awaiting_models or reader.waiting or not has_ended):
            return True
        self._end(None, finished=True)
        return False

    def _read(self, frames: list[ArrayFrame]) -> None:
        plan, sampling = self._current_plan(), self._context.config.sampling
        wanted: list[ReadFrame] = []
        watch_log = self._watch_log if plan.selector or sampling else None
        for number, seconds, picture in frames:
            before, self._last_seconds = self._last_seconds, seconds
            if watch_log:
                watch_log.see(seconds, self.frame_seconds)
            is_sampled = not sampling or sampling.takes(seconds, before, is_keyframe=True)
            if is_sampled and (not plan.selector or plan.selector.wants(number)):
                spans = watch_log.take() if watch_log else []
                wanted.append((number, seconds, self._on_device(picture, FROM_HOST), spans))
        self._counters.skipped += len(frames) - len(wanted)
        self._hold(wanted, plan, watch_log)
        if self._taken > 1 and self.reader.assumes_rate and _needs_times(plan):
            self.notice(_ASSUMED_RATE)

    def _report_seconds(self) -> None:
        """For the summary, in which the iterable's time counts as decoding."""
        files, (reading, stalled) = self._context.files, self._reported_seconds
        now = self._reported_seconds = self.reader.reading_seconds, self.reader.stalled_seconds
        files.reading_seconds += now[0] - reading
        files.stalled_seconds += now[1] - stalled

    def _complete(self, batch: FrameBatch, plan: ExecutionPlan) -> None:
        self._active_at = batch.done_at

    def _return_credits(self, batch: FrameBatch | None, now: float) -> None:
        self._active_at = now
        super()._return_credits(batch, now)

    def _deliver(self, batch: FrameBatch | None) -> None:
        if batch is None and self.reader.error and not self.finalized:
            # In place of its end, so that the results of all earlier frames come first.
            self._context.deliver(self.reader.error)
        else:
            super()._deliver(batch)

    def cancel(self, reason: str) -> None:
        self.reader.stop()
        super().cancel(reason)

    def close_input(self) -> None:
        self.reader.stop()


def _needs_times(plan: ExecutionPlan) -> bool:
    return plan.needs_all_frames or any(isinstance(step, TrackStep) for step in plan.steps)
