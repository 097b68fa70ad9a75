"""A file in a pipeline: read as fast as its results are taken, and never losing a frame."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..devices.gpu import GpuDevice
from ..errors import CopyForbidden, SourceError, UnreadableState, UnsavableState
from ..frames import Picture, PictureFormat
from ..media.decode.demuxer import TrackChoice
from ..media.decode.gop import DecodeHints
from ..media.decode.playback import MIN_FRAMES_TO_SHARE
from ..media.decode.reader import VideoReader
from ..media.decode.resume_point import ResumePoint
from ..sources.signature import FileSignature
from ..sources.spec import SourceSpec
from .blueprint import CompiledGraph
from .checkpoint import Checkpoint, Counts
from .film import Film
from .flow import Passage
from .pixelator import Pixelator
from .source import Delivery, RuntimeContext, Source, failed_report

log = logging.getLogger(__name__)

# However many frames are skipped, a turn ends soon enough for a stop to be prompt.
_MAX_FRAMES_A_TURN = 64
# A large state is saved less often, so that saving takes at most this share of the time.
_SAVING_SHARE = 0.01
# A checkpoint empties a video's encoder and starts another, so with video they are rarer.
_VIDEO_INTERVALS = 5
# What all further decoders may hold. They keep about three times that from the driver.
_MAX_BYTES_AHEAD, _FREE_SHARE_AHEAD = 8 * 2**30, 1 / 8
# A file that is alone must keep all of the streams busy by itself.
_MAX_CREDIT_FACTOR = 4

# Tells the pool that a file may have room again, and whether its last result has been consumed.
Notify = Callable[["FileSource", bool], None]


def unread_report(message: str) -> dict[str, Any]:
    """What `FileSource.report` has, for a file that is not even tried."""
    return failed_report(message) | {"resumed_from": 0, "decoders": 0, "sequential_reason": None}


class FileSource(Source):
    """A frame enters on one of the file's credits, and returns it when it has been consumed.

    Attributes:
        stamp: Of the file as it was opened, if checkpoints are made.
        resumed_from: The first frame that this run reads.
        lost: Frames that the file lacks, or that cannot be decoded. They count as failed.
    """

    def __init__(
        self, source: SourceSpec, blueprint: CompiledGraph, shared: RuntimeContext, notify: Notify
    ) -> None:
        super().__init__(source, blueprint, shared)
        self._notify = notify
        self.stamp: FileSignature | None = None
        self.resumed_from = self.lost = 0
        self._start: Checkpoint | None = None
        self._reader: VideoReader | None = None
        self._shortcuts = DecodeHints(shared.sampling, shared.device)
        self._further_tracks: list[int] = []
        self._caught_up = False
        self._relayed = False
        self._expected_frames = 0
        self._frame_seconds = 0.0
        # Frames that hold a credit although they do not enter the graph: all so far, and returned.
        self._left_out = self._left_out_returned = 0
        self._burst = 0
        self._credits = 0
        self._checkpoint_due = self._lead_seconds = math.inf
        # Bursts that have been read, each with the compilations that it waits for.
        self._held: deque[tuple[Passage, list[Future[None]]]] = deque()
        # Once reading is over: the fault, and whether the end was reached.
        self._outcome: tuple[str | None, bool] | None = None

    def resume(self, checkpoint: Checkpoint, stamp: FileSignature) -> None:
        """Call it before the first turn."""
        self._start, self.stamp, counts = checkpoint, stamp, checkpoint.counts
        self.entered = self.consumed = counts.entered
        self.skipped, self.still = counts.skipped, counts.still
        self.crops_skipped, self.at_max_objects = counts.crops_skipped, counts.at_max_objects
        self._errors, self._first_error = counts.errors, counts.first_error
        self._notices, self.lost = list(checkpoint.notices), checkpoint.bookmark.lost
        self.resumed_from = counts.entered + counts.skipped + self.lost
        self.processed_before = self.processed

    @property
    def awaits_compiler(self) -> bool:
        return bool(self._held) and not all(future.done() for future in self._held[0][1])

    @property
    def has_room(self) -> bool:
        if self._held:
            return self.settled or not self.awaits_compiler
        held = self.entered - self.consumed + self._left_out - self._left_out_returned
        if pixelator := self._pixelator:
            held -= pixelator.waiting_frames
        return held + self._burst <= self._credits or self.settled

    @property
    def frame_seconds(self) -> float:
        return self._frame_seconds

    def return_credits(self, delivery: Delivery, now: float) -> None:
        self._left_out_returned += delivery.note or 0
        self._notify(self, delivery.records is None)

    def cancel(self, reason: str) -> None:
        self.settle(reason)
        self._notify(self, False)

    @property
    def share_done(self) -> float:
        if self.settled:
            return 1.0
        frames = max(self._expected_frames, self.entered + self.skipped + 1)
        return (self.consumed + self.skipped) / frames

    def turn(self, sources_left: int) -> bool:
        """Do a short piece of reading, inside `Device.activate`. False if the file has ended."""
        self._take_decoders(sources_left)
        if self._held:
            self._enter_held()
        elif not self._outcome:
            self._outcome = self._read()
        if self._held or not self._outcome:
            return True
        fault, finished = self._outcome
        self._end(fault, finished=finished)
        return False

    def _take_decoders(self, sources_left: int) -> None:
        """Its share of those that no other source is left to use."""
        shortcuts, reader, tuning = self._shortcuts, self._reader, self._shared.tuning
        device, decoders = self._shared.device, tuning.decoders_for_each(sources_left)
        is_long = self._expected_frames >= MIN_FRAMES_TO_SHARE
        if decoders == shortcuts.decoders or not (
            is_long and reader and self._caught_up and isinstance(device, GpuDevice)
        ):
            return
        frames_left = self._expected_frames - self.entered - self.skipped
        if decoders < shortcuts.decoders or frames_left >= MIN_FRAMES_TO_SHARE / 2:
            room = min(_MAX_BYTES_AHEAD, device.memory()[0] * _FREE_SHARE_AHEAD) / sources_left
            shortcuts.decoders, shortcuts.ahead_frames = decoders, int(room / reader.frame_bytes)
            self._credits = tuning.credits(reader.frame_bytes) * min(decoders, _MAX_CREDIT_FACTOR)

    def _read(self) -> tuple[str | None, bool] | None:
        try:
            if self.settled:
                raise SourceError("it was removed")
            reader = self._reader or self._open()
            self._caught_up = self._caught_up or reader.catch_up()
            if not self._caught_up or self._read_burst(reader):
                return None
            self._require_unchanged()
            fault, finished = reader.fault(), True
            if reader.lost:
                fault = f"{fault}: {reader.lost:,} frame(s) could not be shown"
        except (SourceError, CopyForbidden) as error:
            fault, finished = str(error), False
        finally:
            if self._reader:
                self.decoder = self._reader.decoder
                self.software_reason = self._reader.software_reason or self._shared.software_reason
                for text in self._reader.notices():
                    self.notice(text)
        self.close_input()
        return fault, finished

    def _hold(self, passage: Passage, format: PictureFormat) -> None:
        """Keep a burst out of the graph until its models are compiled for it."""
        futures = self._compilations(passage.plan, format)
        for future in futures:
            future.add_done_callback(lambda _: self._notify(self, False))
        self._held.append((passage, futures))
        self._enter_held()

    def _enter_held(self) -> None:
        if self.settled:
            self._held.clear()
        while self._held and not self.awaits_compiler:
            passage, futures = self._held.popleft()
            for future in futures:
                # A failure stops the run, as that of a batch does.
                future.result()
            self._running_flow().enter(passage)

    def _open(self) -> VideoReader:
        shared, path, start = self._shared, Path(self.source.location), self._start
        self.status = "running" if self.status == "waiting" else self.status
        if shared.checkpoints:
            self._stamp(path)
            self._checkpoint_due = time.monotonic() + self._checkpoint_seconds()
        track = self.source.track
        reader = self._reader = VideoReader(
            path,
            codec_threads=shared.tuning.codec_threads,
            hardware=shared.decoders,
            untagged=shared.untagged,
            start=start.bookmark if start else None,
            shortcuts=self._shortcuts,
            choice=TrackChoice(shared.rate, track.number if track else None),
        )
        self._further_tracks = reader.further_tracks
        self._frame_seconds = reader.frame_seconds
        if start:
            self._restore(start)
            self._start = None
        self._burst = shared.tuning.burst(reader.frame_bytes)
        self._credits = shared.tuning.credits(reader.frame_bytes)
        self._expected_frames = reader.expected_frames
        return reader

    def _restore(self, start: Checkpoint) -> None:
        plan = self._current_plan()
        try:
            plan.restore(start.state)
            if plan.pixelated:
                self._pixelator = Pixelator(plan, is_live=False, start=start)
        except UnreadableState as error:
            raise SourceError(f"{error}; read it again with --overwrite") from error
        self._tallied = plan.tallies(), 0
        if plan.videos:
            saved = list(zip(plan.videos, start.videos, strict=True))
            self._film = Film(self, self._shared.studio, self._deliver, saved)

    def _checkpoint_seconds(self) -> float:
        intervals = _VIDEO_INTERVALS if self._current_plan().videos else 1
        return self._shared.tuning.checkpoint_seconds * intervals

    def _stamp(self, path: Path) -> None:
        try:
            # Opening a pipe would wait for ever. The reader says what is wrong with such a path.
            if not path.is_file():
                return
            if self.stamp is None or self.stamp.has_grown(path):
                self.stamp = FileSignature.of(path)
                return
            difference = self.stamp.difference(path)
        except OSError as error:
            raise SourceError(error.strerror or str(error)) from error
        if difference:
            raise SourceError(f"it has changed ({difference}); read it again with --overwrite")

    def _require_unchanged(self) -> None:
        difference = None
        # One that has been deleted or renamed meanwhile was read whole all the same.
        with suppress(OSError):
            difference = self.stamp and self.stamp.difference(Path(self.source.location))
        if difference:
            raise SourceError(f"it changed while it was being read: {difference}")

    def _read_burst(self, reader: VideoReader) -> bool:
        """Send one burst into the graph. False at the end of the file."""
        plan, read, bookmark = self._current_plan(), list[tuple[int, float, Picture]](), None
        try:
            for _ in range(_MAX_FRAMES_A_TURN):
                number = reader.number
                decoded = reader.read(wanted=plan.selection.wants(number))
                if decoded is None:
                    return False
                seconds, picture = decoded
                if picture is None:
                    self.skipped += 1
                    continue
                read.append((number, seconds, self._on_device(picture, reader.software_reason)))
                if len(read) == self._burst:
                    break
            if read and self._checkpoint_due - time.monotonic() < self._lead_seconds:
                bookmark = reader.bookmark()
            return True
        finally:
            self.lost = reader.lost
            for format, alike in groupby(read, key=lambda frame: frame[2].format):
                numbers, times, pictures = map(list, zip(*alike, strict=True))
                is_last = numbers[-1] == read[-1][0]
                burst, note = self._new_burst(plan, numbers, times, pictures), None
                self._left_out += burst.left_out
                if bookmark and is_last:
                    counts = Counts(self.entered, self.skipped, still=self.still)
                    note = bookmark, counts, [g.to_data() for g in plan.selection.gates.values()]
                passage = Passage(burst, plan, time.monotonic(), note, barrier=bool(note))
                if self._compiles:
                    self._hold(passage, format)
                else:
                    self._running_flow().enter(passage)

    def _complete(self, delivery: Delivery, passage: Passage) -> None:
        delivery.note = passage.burst.left_out
        # A burst is marked when it is read, which in a slow graph is long before it comes out.
        self._lead_seconds = 1.5 * (delivery.made_at - passage.entered_at)
        if not passage.note or delivery.made_at < self._checkpoint_due:
            return
        bookmark: ResumePoint
        bookmark, counts, gates = passage.note
        started = time.thread_time()
        try:
            state = passage.plan.save(gates)
        except UnsavableState as error:
            log.warning("%s: no more checkpoints are made, since %s", self.name, error)
            self._checkpoint_due = math.inf
            return
        counts = replace(
            counts, crops_skipped=self.crops_skipped, at_max_objects=self.at_max_objects
        )
        pixelation = self._pixelator.save() if self._pixelator else None
        delivery.checkpoint = Checkpoint(bookmark, counts, state, pixelation=pixelation)
        pause = (time.thread_time() - started) / _SAVING_SHARE
        interval = self._checkpoint_seconds()
        self._checkpoint_due = time.monotonic() + (interval and max(interval, pause))

    def _look_ahead(
        self, pixelator: Pixelator, delivery: Delivery, passage: Passage | None
    ) -> None:
        super()._look_ahead(pixelator, delivery, passage)
        self._notify(self, False)

    def _deliver(self, delivery: Delivery) -> None:
        # Once one has gone that way, all must, to stay in order.
        self._relayed = self._relayed or bool(delivery.publishers)
        (self._shared.relay if self._relayed else self._shared.deliver)(delivery)

    def with_errors(self, checkpoint: Checkpoint) -> Checkpoint:
        """A delivery's checkpoint made whole, once its records have been counted."""
        counts = replace(checkpoint.counts, errors=self._errors, first_error=self._first_error)
        return replace(checkpoint, counts=counts, notices=list(self._notices))

    def close_input(self) -> None:
        """Free the decoder, inside `Device.activate`, when no thread is taking a turn."""
        if self._reader:
            self._reader.close()
            self._reader = None

    def release(self) -> None:
        super().release()
        self._held.clear()

    def report(self) -> dict[str, Any]:
        shortcuts = self._shortcuts
        was_wanted = shortcuts.sampling or shortcuts.decoders > 1
        report = super().report()
        if self._further_tracks:
            report["further_tracks"] = self._further_tracks
        return report | {
            "frames": report["frames"] + self.lost,
            "failed": report["failed"] + self.lost,
            "resumed_from": self.resumed_from,
            "decoders": shortcuts.most_decoders if self.decoder else 0,
            "sequential_reason": shortcuts.obstacle if was_wanted else None,
        }
