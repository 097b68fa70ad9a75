"""Encodes a source's frames for its clips, where its own packets cannot be used."""

import math
import threading
from collections.abc import Callable, Sequence

from ..errors import CopyForbidden, OutputError
from ..media.decode.packet_tap import ClipPacket, ClipTrack
from ..media.encode.backends import EncodeOptions
from ..media.encode.encoder import Encoder, WriteErrors
from ..media.encode.muxer import TICKS_PER_SECOND
from ..overlay import DrawOptions
from ..overlay.canvas import canvas_size
from ..overlay.scene import Scene
from .annotated_video import Size, VideoFrame
from .base import SinkContext, SinkFrame, SinkSource
from .encoder_pool import DroppingQueue, EncoderPool

# How long a camera's event waits for its frame to be encoded.
_MAX_WAIT_SECONDS = 0.5
# Keyframes are asked for, at each whole second, so that a resumed job has them in the same places.
_OPTIONS = EncodeOptions(keyframe_seconds=600)


class ClipEncoder:
    """Turns frames into H.264 packets, with some labels covered and nothing else drawn.

    A file's frames are encoded at once. A camera's wait in a queue, which drops when it is full.

    Args:
        deliver: Takes the packets, on any thread.
        warn: Is told why a camera's frames cannot be encoded.

    Attributes:
        last_seconds: The time of the last frame. Set it to go on from another encoder's packets.
    """

    def __init__(
        self,
        source: SinkSource,
        context: SinkContext,
        labels: tuple[str, ...],
        deliver: Callable[[list[ClipPacket]], None],
        warn: Callable[[OutputError | CopyForbidden], None],
    ) -> None:
        self.labels, self.last_seconds = labels, -1.0
        self._source, self._deliver, self._warn = source, deliver, warn
        self._pool = context.service(EncoderPool)
        # It is never given a record, so it has nothing but the regions to draw.
        self._scene = Scene(DrawOptions(pixelate=labels))
        self._encoder: Encoder | None = None
        self._size: Size | None = None
        self._failed_size: Size | None = None
        self._is_keyframe_due = False
        self._queued_seconds = self._done_seconds = -math.inf
        self._progress = threading.Condition()
        given = self._pool.threads, context.device, lambda _, frames, __: self._encode(frames)
        self._queue = DroppingQueue(*given) if source.is_live else None

    def add(self, pictures: Sequence[SinkFrame]) -> None:
        frames = [VideoFrame(f.picture, f.seconds, f.wall_time, None, f.regions) for f in pictures]
        if not self._queue:
            self._encode(frames)
        elif frames:
            dropped, seconds = self._queue.dropped, frames[-1].seconds
            self._queue.put((), frames)
            if self._queue.dropped == dropped:
                self._queued_seconds = seconds

    def wait_for(self, seconds: float) -> None:
        """Until the frames up to then have been delivered, or for a short while."""
        last = min(seconds, self._queued_seconds)
        with self._progress:
            self._progress.wait_for(lambda: self._done_seconds >= last, _MAX_WAIT_SECONDS)

    def close(self) -> None:
        if self._queue:
            self._queue.close()
        self._close_encoder()

    def _encode(self, frames: list[VideoFrame]) -> None:
        for frame in frames:
            size = canvas_size(frame.picture.format)
            try:
                if size != self._failed_size:
                    with WriteErrors("a clip"):
                        self._deliver(self._packets(frame, size))
            except (OutputError, CopyForbidden) as error:
                if not self._queue:
                    raise OutputError(str(error)) from None
                # It would only come again.
                self._failed_size = size
                self._close_encoder()
                self._warn(error)
            with self._progress:
                self._done_seconds = frame.seconds
                self._progress.notify_all()

    def _packets(self, frame: VideoFrame, size: Size) -> list[ClipPacket]:
        if not self._encoder or size != self._size:
            self._close_encoder()
            # In its low-delay mode, which holds no frame back from an event or a checkpoint.
            setup = self._pool.setup(self._source, _OPTIONS, size)
            self._encoder, self._size = Encoder(setup, live=True), size
        # Not at the time itself, which frames often miss by a rounding error.
        is_due = (frame.seconds + 0.001) // 1 != (self.last_seconds + 0.001) // 1
        self.last_seconds = frame.seconds
        self._scene.pixelated = frame.regions
        with self._pool.painting(()) as painter:
            nv12 = painter.paint(frame.picture, self._scene, size)
            packets = self._encoder.encode(nv12, frame.seconds, keyframe=is_due)
        # A new encoder's first keyframe is no place to start a clip at, unless one is due.
        self._is_keyframe_due |= is_due
        track = ClipTrack("h264", self._source.frame_seconds)
        made = []
        for packet in packets:
            starts = packet.is_keyframe and self._is_keyframe_due
            self._is_keyframe_due &= not starts
            seconds = packet.pts / TICKS_PER_SECOND
            made.append(ClipPacket(packet.data, seconds, track=track if starts else None))
        return made

    def _close_encoder(self) -> None:
        encoder, self._encoder = self._encoder, None
        if encoder:
            encoder.close()
