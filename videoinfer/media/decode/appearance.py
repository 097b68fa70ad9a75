"""How a stream's frames are to be shown, as that changes along the way."""

from __future__ import annotations

import av
import numpy as np

from ...frames import Crop, UntaggedMatrix
from .frames import PNG_CODECS, FrameWrapper, display_turn
from .hardware.pool import Decoder, DecoderPool, HardwareFailure
from .headers import Shape

UPRIGHT = (1, 0, 0, 1)
# These can state an orientation for each frame.
_TURNING_CODECS = frozenset({"h264", "hevc", "mjpeg"})


def turn_of(frame: av.VideoFrame, codec: str) -> tuple[float, ...]:
    return tuple(display_turn(frame, codec).ravel().tolist())


class DisplayGeometry:
    """Chooses the wrapper for a frame, and keeps it for as long as it fits.

    Attributes:
        turn: In force, row by row.
        software_turn: Of the first frame in software, which adds the container's display matrix.
            Hardware decoders are not told of that.
        shape: What the latest sequence header says, if that is known.
        pixel_aspect: In force.
        changes: How many times the wrapper has been replaced.
        sticks: The decoder has met an orientation that no flush will make it forget.
    """

    def __init__(
        self,
        context: Decoder,
        hardware: DecoderPool | None,
        untagged: UntaggedMatrix | None,
        crop: Crop,
    ) -> None:
        self.turn: tuple[float, ...] | None = None
        self.software_turn: tuple[float, ...] | None = None
        self.shape: Shape | None = None
        self.pixel_aspect = 1.0
        self.changes = -1
        self.sticks = False
        self._context, self._hardware, self._untagged = context, hardware, untagged
        self._crop = crop
        self._codec = context.codec.canonical_name
        self._container_turn: tuple[float, ...] | None = None
        self._description: tuple[object, ...] = ()

    def wrapper(self, frame: av.VideoFrame, *, new_sequence: bool) -> FrameWrapper:
        """Call at each keyframe, and whenever a frame is plainly unlike the last."""
        is_stated = self._codec in _TURNING_CODECS and "DISPLAYMATRIX" in frame.side_data
        self.sticks |= is_stated and self._codec == "hevc"
        if self.turn is None:
            self.turn = turn_of(frame, self._codec)
            if self.software_turn and self.software_turn != self.turn:
                self._container_turn = self.software_turn
        elif is_stated:
            self.turn = turn_of(frame, self._codec)
        # H.264's decoder reports an orientation once, and it lasts until the headers are next
        # repeated. The others report it with every frame.
        elif self._codec in _TURNING_CODECS and (new_sequence or self._codec != "h264"):
            self.turn = UPRIGHT
        turn = self.turn = self._container_turn or self.turn
        pool = self._hardware
        size = self._true_size(frame, pool) if pool else (frame.width, frame.height)
        pixels = (frame.sw_format or frame.format).name
        colours = frame.colorspace, frame.color_range, frame.color_trc, frame.color_primaries
        description = size, pixels, colours, turn, self.pixel_aspect
        if description != self._description:
            matrix = np.array(turn, float).reshape(2, 2)
            # PNG's interlacing is an order of storage, and has no fields.
            has_fields = self._codec not in PNG_CODECS
            self._wrapper = FrameWrapper(
                frame, size, matrix, self.pixel_aspect, self._crop, has_fields, self._untagged
            )
            self._description = description
            self.changes += 1
        return self._wrapper

    def _true_size(self, frame: av.VideoFrame, pool: DecoderPool) -> tuple[int, int]:
        what = (
            f"{self._codec} {(frame.sw_format or frame.format).name} {frame.width}x{frame.height}"
        )
        if not pool.decoded(self._context, frame):
            raise pool.refusal(what)
        if pool.gives_true_sizes:
            return frame.width, frame.height
        # NVDEC rounds odd sizes up. The decoder knows better, unless it has reached the next size.
        sizes = [self.shape.size] if self.shape else []
        for width, height in [*sizes, (self._context.width, self._context.height)]:
            if frame.width - width in (0, width % 2) and frame.height - height in (0, height % 2):
                if height % 2 and not pool.takes_odd_heights:
                    raise HardwareFailure(f"{pool.title} misplaces colour at a height of {height}")
                return width, height
        # A crop at the left or top, which FFmpeg cannot apply on a GPU.
        raise HardwareFailure(f"{pool.title} does not crop {what} as the stream asks")
