"""How much of a GPU's memory decoders take, and may take. See docs/reference/jobs.md."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

# What most encoders' streams stay within: references, and pictures that wait to be shown.
USUAL_PICTURES = 6
FULL_HD_BYTES = 2048 * 1088 * 3 // 2
# Beyond those of the stream: FFmpeg's spare surfaces, the output surface, and motion vectors.
_FURTHER_SURFACES = 8
_FIXED_BYTES = 8 * 2**20
# The driver gives whole pages to anything over half of one.
_PAGE_BYTES = 2 * 2**20
# A decoder keeps the memory of all the frames that it has had out at once, and the last of one
# file are still in flight when the next begins.
_FILES_IN_FLIGHT = 2
_MIN_SHARE, _MAX_SHARE = 1 / 10, 1 / 2
# Left to the models, whose batches allocate as they first meet each size.
_RESERVE_BYTES = 512 * 2**20


def decoder_bytes(frame_bytes: int, frames: int, pictures: int = USUAL_PICTURES) -> int:
    """For a stream that keeps so many `pictures`, and has so many `frames` in flight."""
    if frame_bytes > _PAGE_BYTES // 2:
        frame_bytes += -frame_bytes % _PAGE_BYTES
    return _FIXED_BYTES + (pictures + _FURTHER_SURFACES + frames) * frame_bytes


@dataclass(frozen=True)
class MemoryBudget:
    """What the decoders of one process may take of a GPU, with their frames in flight.

    Attributes:
        free: Gives the GPU's free bytes.
        open_files: How many are to be read at once, if there is room.
        credits: Gives the frames that a file may have in flight, from the bytes of one.
    """

    free: Callable[[], int]
    open_files: int
    credits: Callable[[int], int]

    def cost(self, frame_bytes: int, pictures: int = USUAL_PICTURES) -> int:
        return decoder_bytes(frame_bytes, _FILES_IN_FLIGHT * self.credits(frame_bytes), pictures)

    @cached_property
    def limit(self) -> int:
        """Fixed when it is first asked for, since the decoders then begin to take what is free."""
        free, usual = self.free(), self.open_files * self.cost(FULL_HD_BYTES)
        return int(min(max(usual, _MIN_SHARE * free), _MAX_SHARE * free))

    def has_room(self, frame_bytes: int, pictures: int) -> bool:
        """Whether one more decoder fits now. Cameras and other programs keep to no limit."""
        return self.free() >= decoder_bytes(frame_bytes, 1, pictures) + _RESERVE_BYTES
