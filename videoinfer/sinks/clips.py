"""The verb `clips`: saves the seconds around each of the source's events as an MP4.

A clip has the source's own packets if it can. Otherwise every frame is encoded as it comes, since
what an event wants to show has then already passed. Either way the packets go to a `ClipCutter`.
"""

import logging
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, dropwhile
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from ..devices.gpu import GpuDevice
from ..errors import SettingsError
from ..media.decode.packet_tap import ClipPacket, PacketTap
from ..media.encode.clip_cutter import ClipCutter, CutterState
from ..overlay.shapes import shape_routines
from ..sources.names import CLIPS_ENDING, utc_stamp
from ..stats import SourceStats
from ..util.saved_state import unwrap, wrap
from ..util.threads import start_thread
from .base import ResultBatch, SinkContext, SinkSource, SourceSink
from .checkpoint import Checkpoint
from .clip_encoder import ClipEncoder
from .disk_space import DiskSpace

log = logging.getLogger(__name__)

# A camera's packets are handled in runs of so long, since each call finds the CPU's caches cold.
_COLLECT_SECONDS, _FLUSH_SECONDS = 2.0, 1.0


class ClipsOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `clips`. With `encode`, they are H.264 whatever the source is."""

    ONE_OR_MORE: ClassVar = ("events",)

    events: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    before_seconds: Annotated[float, Meta(ge=0, le=300)] = 5.0
    after_seconds: Annotated[float, Meta(ge=0, le=300)] = 5.0
    pixelate: bool = True
    encode: bool = False

    def may_copy(self, pixelated: Sequence[str]) -> bool:
        """Whether clips may have the source's packets, in a graph that covers those labels."""
        return not (self.encode or (self.pixelate and pixelated))


class _State(msgspec.Struct):
    """The sink's part of a checkpoint. `labels` is None if the packets are the source's own."""

    cutter: CutterState
    labels: tuple[str, ...] | None
    counts: dict[str, int]


class ClipFlusher:
    """Has cameras' open clips written once a second, on one thread for them all.

    So a slow disk holds up no result, and a camera that falls silent leaves nothing unwritten.
    """

    def __init__(self) -> None:
        self._flushes: set[Callable[[], None]] = set()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def add(self, flush: Callable[[], None]) -> None:
        with self._changed:
            self._flushes.add(flush)
            self._thread = self._thread or start_thread("clips", self._work)

    def remove(self, flush: Callable[[], None]) -> None:
        """The thread ends with the last."""
        with self._changed:
            self._flushes.discard(flush)
            if self._flushes or not (thread := self._thread):
                return
            self._thread = None
            self._changed.notify_all()
        thread.join()

    def _work(self) -> None:
        own = threading.current_thread()
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._thread is not own, _FLUSH_SECONDS):
                    return
                flushes = list(self._flushes)
            while flushes:
                flushes.pop()()


class ClipSink(SourceSink[ClipsOptions]):
    """Gives events `clip`, a path below the output folder, and `clip_seconds`, their time in it."""

    verb, schema = "clips", ClipsOptions

    def __init__(self, source: SinkSource, context: SinkContext) -> None:
        super().__init__(source, context)
        self._cutter: ClipCutter | None = None
        self._encoder: ClipEncoder | None = None
        # A camera's packets are collected from its tap in runs, by `write` or by the flusher.
        self._tap: PacketTap | None = None
        self._collecting = threading.Lock()
        self._collect_at = -math.inf
        self._counts = Counter(clips=0, events=0, missed=0)
        self._last_name = self._fault = ""
        # After a resume, the number of the ring's last packet, and the latest time in it.
        self._restored: tuple[int, float] | None = None

    @classmethod
    def check(cls, options: ClipsOptions, earlier: Sequence[ClipsOptions]) -> None:
        if earlier:
            raise SettingsError("a graph has one clips, for all of its events")

    @classmethod
    def require(cls, options: ClipsOptions, context: SinkContext) -> None:
        context.require_folder(cls.verb)
        if options.encode and isinstance(context.device, GpuDevice):
            context.device.copies.allow("pixels", "clips are encoded from host memory")

    @classmethod
    def prepare(cls, options: ClipsOptions, context: SinkContext) -> None:
        if options.encode:
            shape_routines()

    def configure(self, options: Sequence[ClipsOptions]) -> None:
        super().configure(options)
        self._collect_at = -math.inf
        if not options:
            self.close()

    def ignores(self, batch: ResultBatch) -> bool:
        is_plain = not batch.extras and batch.packets is not None
        return (is_plain and batch.first_seconds < self._collect_at) or not self.options

    def may_block(self, batch: ResultBatch) -> bool:
        if not (self._source.is_live and self._is_set_for(self._labels(batch))):
            return True
        return bool(batch.extras) and any(self._events(batch))

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        if self.ignores(batch):
            return
        options, labels = self.options[0], self._labels(batch)
        if not self._is_set_for(labels):
            self._start(labels)
        cutter = self._cutter
        assert cutter
        earliest = batch.first_seconds - options.before_seconds
        if self._encoder:
            cutter.add((), earliest)
            self._encoder.add(batch.pictures)
        elif source.is_live:
            self._tap = source.packet_tap or self._tap
            self._collect_at = batch.first_seconds + _COLLECT_SECONDS
            self._collect(earliest)
        else:
            cutter.add(self._new(batch.packets or ()), earliest)
        for index, events in self._events(batch) if batch.extras else ():
            self._cut(cutter, batch, index, events)
        if cutter.has_open_clips and not source.is_live:
            cutter.flush()

    def checkpoint(self, source: SinkSource, checkpoint: Checkpoint) -> None:
        if self._cutter:
            state = _State(self._cutter.save(), self._encoded_labels, self._counts)
            checkpoint.sinks = {**checkpoint.sinks, self.verb: wrap(self.verb, state)}

    def restore(self, source: SinkSource, checkpoint: Checkpoint) -> None:
        if saved := checkpoint.sinks.get(self.verb):
            state = unwrap(self.verb, saved, _State)
            self._start(state.labels).restore(state.cutter)
            self._counts, packets = Counter(state.counts), state.cutter.packets
            self._last_name = state.cutter.clips[-1][0].name if state.cutter.clips else ""
            if packets:
                self._restored = packets[-1].number, max(packet.seconds for packet in packets)
                if self._encoder:
                    self._encoder.last_seconds = packets[-1].seconds

    def end(self, source: SinkSource) -> None:
        """Frames that the graph did not want may have followed a file's last batch."""
        if self._cutter and not (self._encoder or source.is_live) and (tap := source.packet_tap):
            self._cutter.add(self._new(tap.take()))

    def close(self) -> None:
        self._end_feed()
        cutter, self._cutter = self._cutter, None
        if cutter:
            self.context.service(ClipFlusher).remove(self._flush)
            with self._going_on():
                try:
                    cutter.flush()
                finally:
                    cutter.close()

    def stats(self, stats: SourceStats) -> None:
        stats.sinks[self.verb] = dict(self._counts)

    def _collect(self, earliest: float | None = None) -> None:
        with self._collecting:
            if self._tap and self._cutter:
                self._cutter.add(self._tap.take(), earliest)

    def _labels(self, batch: ResultBatch) -> tuple[str, ...] | None:
        """Those to cover if the batch must be encoded, and otherwise None."""
        options = self.options[0]
        if batch.packets is not None and options.may_copy(batch.pixelated):
            return None
        return batch.pixelated if options.pixelate else ()

    def _is_set_for(self, labels: tuple[str, ...] | None) -> bool:
        return bool(self._cutter) and labels == self._encoded_labels

    def _start(self, labels: tuple[str, ...] | None) -> ClipCutter:
        """Go on with packets of that kind."""
        source, config = self._source, self.context.config
        if (labels or ()) != (self._encoded_labels or ()):
            # With an empty ring, no clip can show what was clear before these labels were set.
            self.close()
        self._end_feed()
        if not self._cutter:
            assert config.out
            self._cutter = ClipCutter(config.out, is_live=source.is_live)
        if labels is not None:
            self._encoder = ClipEncoder(source, self.context, labels, self._cutter.add, self._warn)
        return self._cutter

    def _end_feed(self) -> None:
        """Give the cutter the last packets of the encoder or the tap."""
        encoder, self._encoder = self._encoder, None
        if encoder:
            encoder.close()
        self._collect()
        with self._collecting:
            self._tap, self._collect_at = None, -math.inf

    @property
    def _encoded_labels(self) -> tuple[str, ...] | None:
        return self._encoder.labels if self._encoder else None

    def _new(self, packets: Sequence[ClipPacket]) -> Sequence[ClipPacket]:
        """A reader that resumes starts at an earlier keyframe, and so repeats packets."""
        if self._restored:
            # The numbers alone would not do: they begin again in each file of a joined recording.
            number, end = self._restored[0], self._restored[1] + self._source.frame_seconds / 2
            packets = list(dropwhile(lambda p: p.number <= number and p.seconds < end, packets))
            self._restored = None if packets else self._restored
        return packets

    def _events(self, batch: ResultBatch) -> Iterator[tuple[int, list[dict[str, Any]]]]:
        """By position, the events that are to have clips."""
        types = self.options[0].events
        for index in sorted(batch.extras):
            events = batch.extras[index].get("events", ())
            if wanted := [event for event in events if not types or event["type"] in types]:
                yield index, wanted

    def _cut(
        self, cutter: ClipCutter, batch: ResultBatch, index: int, events: list[dict[str, Any]]
    ) -> None:
        options, seconds, found = self.options[0], batch.times[index], None
        if self._has_room():
            if self._encoder:
                self._encoder.wait_for(seconds)
            span = seconds - options.before_seconds, seconds, seconds + options.after_seconds
            with self._going_on():
                found = cutter.cut(*span, partial(self._name, batch, index))
        self._counts["events" if found else "missed"] += len(events)
        if found:
            name, offset = found
            self._counts["clips"] += name != self._last_name
            self._last_name, self._fault = name, ""
            for event in events:
                event["clip"], event["clip_seconds"] = name, round(offset, 3)
            if self._source.is_live:
                self.context.service(ClipFlusher).add(self._flush)

    def _name(self, batch: ResultBatch, index: int) -> str:
        folder, frame = batch.source + CLIPS_ENDING, batch.frames[index]
        out = self.context.config.out
        if not (self._source.is_live and batch.wall_times and out):
            return f"{folder}/{frame}.mp4"
        # A camera's frames count from 0 again whenever it is added, which may be within a second.
        stem = f"{folder}/{utc_stamp(batch.wall_times[index])}-{frame}"
        names = (f"{stem}-{number}.mp4" if number > 1 else f"{stem}.mp4" for number in count(1))
        return next(name for name in names if not os.path.lexists(out / name))

    def _has_room(self) -> bool:
        folder = self.context.config.out
        assert folder
        return not self._source.is_live or self.context.service(DiskSpace).has_room(folder, "clips")

    def _flush(self) -> None:
        if not ((cutter := self._cutter) and cutter.has_open_clips):
            return
        try:
            with self._going_on():
                if self._has_room():
                    self._collect()
                    cutter.flush()
                else:
                    cutter.close()
        except Exception as error:
            self.context.on_error(error)

    def _warn(self, problem: object) -> None:
        """Once, until a clip has been made again."""
        if not self._fault:
            self._fault = str(problem)
            log.warning("%s: events get no clips for now: %s", self._source.name, problem)
