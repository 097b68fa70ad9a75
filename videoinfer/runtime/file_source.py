"""A file in a pipeline: read as fast as its results are taken, and never losing a frame."""

import logging
import math
import time
from collections import deque
from contextlib import suppress
from copy import deepcopy
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..devices.gpu import GpuDevice
from ..errors import CopyForbidden, SourceError, UnreadableState, UnsavableState
from ..frames import Picture
from ..graph.batch import FrameBatch
from ..graph.ops.track import TrackStep
from ..graph.pixelation import Pixelator
from ..graph.plan import CompiledGraph, ExecutionPlan
from ..media.decode.continuity import looks_split
from ..media.decode.demuxer import TrackChoice
from ..media.decode.gop_splitter import MAX_PARALLEL_DECODERS, DecodeHints, GopStats
from ..media.decode.joined_reader import JoinedReader
from ..media.decode.resume_point import ResumePoint
from ..media.decode.video_reader import MIN_FRAMES_TO_SHARE, VideoReader
from ..media.decode.watched import Span, WatchLog
from ..sinks.checkpoint import Checkpoint, Counts
from ..sources.spec import FileSignature, SourceSpec
from ..stats import SourceStats
from .source import RuntimeContext, Source

log = logging.getLogger(__name__)

# However many frames are skipped, a turn ends soon enough for a stop to be prompt.
_MAX_FRAMES_PER_TURN = 64
# A large state is saved less often, so that saving takes at most this share of the time.
_SAVING_SHARE = 0.01
# A checkpoint empties a video's encoder and starts another, so with video they are rarer.
_VIDEO_INTERVALS = 5
# For the frames that further decoders hold. The driver gives them about three times as much.
_MAX_BYTES_AHEAD, _FREE_SHARE_AHEAD = 8 * 2**30, 1 / 8
# A file that is alone must keep all of the streams busy by itself.
_MAX_CREDIT_FACTOR = 4
_LOOKS_SPLIT = (
    "it and the files after it look like one recording. Tracks and counts start again in each "
    "file: give --join to carry them across"
)

# From where a file resumes, and the signature that it had.
FileStart = tuple[Checkpoint, FileSignature]
Reader = VideoReader | JoinedReader
# A frame's number, time and picture, and what the watch log gave for it.
ReadFrame = tuple[int, float, Picture, list[Span]]


class _PendingCheckpoint(NamedTuple):
    """The parts of a checkpoint that are known as a batch is read."""

    resume_point: ResumePoint
    counts: Counts
    selector: list[Any]


class _AwaitsMemory(Exception):
    """A file's decoder does not fit until other files have ended."""


class FileBatch(FrameBatch):
    """A lossless source's frames. A pending checkpoint is completed as they leave the graph.

    Attributes:
        insists: Its checkpoint is made even if none is due by then.
        file: Which of a joined source's files they are from.
    """

    pending_checkpoint: _PendingCheckpoint | None = None
    insists = False
    file: str | None = None


class LosslessSource(Source):
    """The base of files and arrays. Each frame takes a credit, and returns it when consumed."""

    def __init__(self, spec: SourceSpec, graph: CompiledGraph, context: RuntimeContext) -> None:
        super().__init__(spec, graph, context)
        self._watch_log = WatchLog()
        # Credits that have been taken and returned. Frames for a video alone take them too.
        self._taken = self._returned = 0
        # Batches that have been read, and wait for their models to be compiled.
        self._awaiting_models: deque[tuple[FileBatch, ExecutionPlan]] = deque()

    @property
    def _in_flight(self) -> int:
        return self._taken - self._returned - self._frames_awaiting_regions

    @property
    def _is_compiling(self) -> bool:
        compiling = self._readiness and self._readiness[2]
        return bool(compiling and not compiling[-1].done())

    def _hold(self, read: list[ReadFrame], plan: ExecutionPlan, watch_log: WatchLog | None) -> None:
        """Make batches of frames that have just been read, for `_enter_awaiting`."""
        self._taken += len(read)
        for _, alike in groupby(read, key=lambda frame: frame[2].format):
            numbers, times, pictures, spans = map(list, zip(*alike, strict=True))
            batch = FileBatch(self.name, numbers, times, pictures, self._context.device)
            self._admit(batch, plan)
            if watch_log:
                batch.watched = watch_log.for_records(spans, batch.places, is_live=False)
            self._awaiting_models.append((batch, plan))

    def _admit(self, batch: FileBatch, plan: ExecutionPlan) -> None:
        if (start := self.spec.start_time) is not None:
            batch.decoded_wall_times = [start + seconds for seconds in batch.times]
        self._select(batch, plan)

    def _enter_awaiting(self) -> None:
        if self.finalized:
            self._awaiting_models.clear()
        # A failure to compile stops the run, as that of a batch does.
        while self._awaiting_models and self._models_ready(
            self._awaiting_models[0][1], self._awaiting_models[0][0].format
        ):
            batch, plan = self._awaiting_models.popleft()
            self._running_executor().enter(batch, plan, is_barrier=bool(batch.pending_checkpoint))

    def _return_credits(self, batch: FrameBatch | None, now: float) -> None:
        if batch is not None:
            self._returned += len(batch.decoded_numbers)
            self.wake()

    def cancel(self, reason: str) -> None:
        self.finalize(reason)
        self.wake()

    def release(self) -> None:
        super().release()
        self._awaiting_models.clear()


class FileSource(LosslessSource):
    """A file, which is opened when the `FileQueue` has a place for it."""

    def __init__(
        self,
        spec: SourceSpec,
        graph: CompiledGraph,
        context: RuntimeContext,
        start: FileStart | None,
    ) -> None:
        super().__init__(spec, graph, context)
        self._queue = context.files
        self._start: Checkpoint | None = None
        self._reader: Reader | None = None
        self._hints = DecodeHints(context.device)
        self._gop_stats = GopStats()
        self._caught_up = self._is_parked = False
        # Frames that the file lacks, or that cannot be decoded. They count as failed.
        self._lost = 0
        self._expected_frames = self._batch_frames = self._credits = 0
        self._frame_seconds = self._turn_ended_at = 0.0
        self._checkpoint_due = self._lead_seconds = math.inf
        # Once reading is over: the fault, and whether the end was reached.
        self._outcome: tuple[str | None, bool] | None = None
        if start:
            self._resume(*start)
        self._queue.add(self, spec.first_file if context.decoding.hardware else None)

    def _resume(self, checkpoint: Checkpoint, signature: FileSignature) -> None:
        self._start, self.signature, counts = checkpoint, signature, checkpoint.counts
        self.entered = self.consumed = counts.entered
        self._notices, self._lost = list(checkpoint.notices), checkpoint.resume_point.lost
        self._first_error = counts.first_error
        self._watch_log = deepcopy(counts.watch_log) or self._watch_log
        self._counters = SourceStats(
            skipped=counts.skipped,
            failed=counts.errors,
            still=counts.still,
            crops_skipped=counts.crops_skipped,
            at_max_objects=counts.at_max_objects,
            resumed_from=counts.entered + counts.skipped + self._lost,
        )
        self.processed_before = self.processed

    @property
    def frame_seconds(self) -> float:
        return self._frame_seconds

    @property
    def share_done(self) -> float:
        skipped = self._counters.skipped
        frames = max(self._expected_frames, self.entered + skipped + 1)
        return 1.0 if self.finalized else (self.consumed + skipped) / frames

    def is_ready(self) -> bool:
        if self._awaiting_models:
            is_ready = self.finalized or not self._is_compiling
        elif not self._reader:
            return self.finalized or not self._queue.awaits_memory(self)
        else:
            is_ready = self._in_flight + self._batch_frames <= self._credits or self.finalized
        if is_ready and self._turn_ended_at:
            self._queue.stalled_seconds += time.monotonic() - self._turn_ended_at
        return is_ready

    def _return_credits(self, batch: FrameBatch | None, now: float) -> None:
        if batch is None:
            self._queue.update(consumed=1)
        super()._return_credits(batch, now)

    def take_turn(self) -> bool:
        started = time.monotonic()
        self._take_decoders(max(1, self._context.sources_left()))
        if not (self._awaiting_models or self._outcome):
            self._outcome = self._read()
        self._enter_awaiting()
        self._queue.look_ahead()
        self._turn_ended_at = time.monotonic()
        self._queue.reading_seconds += self._turn_ended_at - started
        if self._is_parked != bool(self._awaiting_models):
            self._is_parked = not self._is_parked
            self._queue.update(parked=1 if self._is_parked else -1)
        if self._awaiting_models or not self._outcome:
            return True
        self._end(self._outcome[0], finished=self._outcome[1])
        self._queue.close(self)
        return False

    def _take_decoders(self, sources_left: int) -> None:
        """Give a long file its share of the NVDEC engines that no other source is left to use."""
        hints, reader, device = self._hints, self._reader, self._context.device
        decoders = max(1, MAX_PARALLEL_DECODERS // sources_left)
        is_long = self._expected_frames >= MIN_FRAMES_TO_SHARE
        if decoders == hints.decoders or not (
            is_long and reader and self._caught_up and isinstance(device, GpuDevice)
        ):
            return
        frames_left = self._expected_frames - self.entered - self._counters.skipped
        if decoders < hints.decoders or frames_left >= MIN_FRAMES_TO_SHARE / 2:
            room = min(_MAX_BYTES_AHEAD, device.memory()[0] * _FREE_SHARE_AHEAD) / sources_left
            hints.decoders, hints.ahead_frames = decoders, int(room / reader.frame_bytes)
            credits = self._context.sizes.credits(reader.frame_bytes)
            self._credits = credits * min(decoders, _MAX_CREDIT_FACTOR)

    def _read(self) -> tuple[str | None, bool] | None:
        try:
            if self.finalized:
                raise SourceError("it was removed")
            reader = self._reader or self._open()
            self._caught_up = self._caught_up or reader.catch_up()
            if not self._caught_up or self._read_batch(reader):
                return None
            self._require_unchanged(Path(self.spec.location))
            self._notice_split()
            fault, finished = reader.fault(), True
            if reader.lost:
                fault = f"{fault}: {reader.lost:,} frame(s) could not be shown"
        except _AwaitsMemory:
            return None
        except (SourceError, CopyForbidden) as error:
            fault, finished = str(error), False
        finally:
            if self._reader:
                self._counters.decoder = self._reader.decoder
                reason = self._reader.software_reason or self._context.software_reason
                self._counters.software_reason = reason
                for text in self._reader.notices():
                    self.notice(text)
        self.close_input()
        return fault, finished

    def _notice_split(self) -> None:
        names, steps = self.spec.neighbours, self._current_plan().steps
        if names and any(isinstance(step, TrackStep) for step in steps):
            path = Path(self.spec.location)
            if looks_split([path, *map(path.with_name, names)]):
                self.notice(_LOOKS_SPLIT)

    def _open(self) -> Reader:
        context, path, start = self._context, Path(self.spec.location), self._start
        self.status = "running" if self.status == "waiting" else self.status
        if context.config.checkpoints:
            self._sign(path)
            self._checkpoint_due = time.monotonic() + self._checkpoint_seconds()
        # The plan decides whether packets are tapped, and the reader reads some as it opens.
        self._current_plan()
        self._hints.reserve, self._hints.tap = self._reserve, self.packet_tap
        try:
            reader = self._new_reader(start.resume_point if start else None)
        finally:
            self._hints.reserve = None
        self._reader, self._gop_stats = reader, reader.gop_stats
        self._counters.further_tracks = reader.further_tracks
        self._frame_seconds = reader.frame_seconds
        if start:
            self._restore(start)
            self._start = None
        self._size_batches(reader)
        return reader

    def _new_reader(self, start: ResumePoint | None) -> Reader:
        spec, context = self.spec, self._context
        choice = TrackChoice(track=spec.track.number if spec.track else None)
        path, hints = Path(spec.location), self._hints
        reader = VideoReader(path, context.decoding, choice=choice, start=start, hints=hints)
        if context.config.clock and spec.start_time is None:
            reader.close()
            raise SourceError("its creation time could not be read as the run began")
        return reader

    def _size_batches(self, reader: Reader) -> None:
        self._batch_frames = self._context.sizes.batch_frames(reader.frame_bytes)
        self._credits = self._context.sizes.credits(reader.frame_bytes)
        self._expected_frames = reader.expected_frames

    def _reserve(self, size: int) -> None:
        pool = self._context.decoding.hardware
        if pool and pool.memory and not self._queue.reserve(self, size, pool.memory.limit):
            raise _AwaitsMemory

    def _restore(self, start: Checkpoint) -> None:
        plan = self._current_plan()
        try:
            plan.restore(start.state)
            if plan.pixelation.labels:
                self._pixelator = Pixelator(plan.pixelation, is_live=False, start=start)
        except UnreadableState as error:
            raise SourceError(f"{error}; read it again with --overwrite") from error
        self._totals = plan.totals(), 0
        if plan.outputs:
            self._sink_chain(start)

    def _checkpoint_seconds(self) -> float:
        # With clips, a checkpoint holds seconds of packets.
        has_video = self._current_plan().needs_all_frames or self.packet_tap
        intervals = _VIDEO_INTERVALS if has_video else 1
        return self._context.sizes.checkpoint_seconds * intervals

    def _sign(self, path: Path) -> None:
        try:
            # Opening a pipe would wait for ever. The reader says what is wrong with such a path.
            if not path.is_file():
                return
            if self.signature is None or self.signature.has_grown(path):
                self.signature = FileSignature.of(path)
                return
            difference = self.signature.difference(path)
        except OSError as error:
            raise SourceError(error.strerror or str(error)) from error
        if difference:
            raise SourceError(f"it has changed ({difference}); read it again with --overwrite")

    def _require_unchanged(self, path: Path) -> None:
        difference = None
        # One that has been deleted or renamed meanwhile was read whole all the same.
        with suppress(OSError):
            difference = self.signature and self.signature.difference(path)
        if difference:
            raise SourceError(f"it changed while it was being read: {difference}")

    def _read_batch(self, reader: Reader) -> bool:
        """Read the next frames, and hold them for the graph. False at the end of the file."""
        plan, resume_point = self._current_plan(), None
        read: list[ReadFrame] = []
        selector, counters = plan.selector, self._counters
        watch_log = self._watch_log if selector or self._context.decoding.sampling else None
        tap = self._hints.tap = self.packet_tap
        if tap and not tap.can_copy:
            plan.keep_all_pictures()
        try:
            for _ in range(_MAX_FRAMES_PER_TURN):
                number = reader.number
                decoded = reader.read(wanted=not selector or selector.wants(number))
                if decoded is None:
                    if reader.ended:
                        return False
                    # Another file follows.
                    break
                seconds, picture = decoded
                if tap:
                    tap.shown(seconds)
                if watch_log:
                    watch_log.see(seconds, reader.frame_seconds)
                if picture is None:
                    counters.skipped += 1
                    continue
                picture = self._on_device(picture, reader.software_reason)
                read.append((number, seconds, picture, watch_log.take() if watch_log else []))
                if len(read) == self._batch_frames:
                    break
            if read and self._wants_checkpoint(reader):
                resume_point = reader.resume_point()
            return True
        finally:
            self._lost = reader.lost
            self._hold(read, plan, watch_log)
            if resume_point:
                counts = Counts(self.entered, counters.skipped, still=counters.still)
                counts = replace(counts, watch_log=deepcopy(watch_log))
                pending = _PendingCheckpoint(resume_point, counts, plan.save_selector())
                self._awaiting_models[-1][0].pending_checkpoint = pending

    def _wants_checkpoint(self, reader: Reader) -> bool:
        return self._checkpoint_due - time.monotonic() < self._lead_seconds

    def _complete(self, batch: FrameBatch, plan: ExecutionPlan) -> None:
        assert isinstance(batch, FileBatch)
        # A batch is marked when it is read, which in a slow graph is long before it comes out.
        self._lead_seconds = 1.5 * (batch.done_at - batch.entered_at)
        is_due = batch.insists or batch.done_at >= self._checkpoint_due
        if not (is_due and (pending := batch.pending_checkpoint)):
            return
        started = time.thread_time()
        try:
            state = plan.save(pending.selector)
        except UnsavableState as error:
            log.warning("%s: no more checkpoints are made, since %s", self.name, error)
            self._checkpoint_due = math.inf
            return
        so_far = self._counters
        counts = replace(
            pending.counts, crops_skipped=so_far.crops_skipped, at_max_objects=so_far.at_max_objects
        )
        pixelation = self._pixelator.save() if self._pixelator else None
        batch.checkpoint = Checkpoint(pending.resume_point, counts, state, pixelation=pixelation)
        pause = (time.thread_time() - started) / _SAVING_SHARE
        interval = self._checkpoint_seconds()
        self._checkpoint_due = time.monotonic() + (interval and max(interval, pause))

    def close_input(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None

    def stats(self) -> SourceStats:
        stats, gops = super().stats(), self._gop_stats
        stats.frames, stats.failed = stats.frames + self._lost, stats.failed + self._lost
        stats.decoders = gops.max_decoders if stats.decoder else 0
        if self._context.decoding.sampling or self._hints.decoders > 1:
            stats.sequential_reason = gops.sequential_reason
        return stats
