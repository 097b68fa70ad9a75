"""Which times a source's frames have covered, for records that have skipped frames between them."""

from collections.abc import Iterable, Sequence

import msgspec

# Tracks outlast a gap of this length, and the times in file names are no more exact.
BRIDGED_SECONDS = 2.0
# How much longer than usual a step may be, since frame rates vary.
_SLACK = 1.5

# The times of the first and the last of some frames that have no gap between them.
Span = tuple[float, float]


def is_gap(seconds: float, usual_seconds: float) -> bool:
    return seconds > _SLACK * usual_seconds + BRIDGED_SECONDS


class WatchLog(msgspec.Struct):
    """Gives the records of one source their `watched`. A file's checkpoints store it.

    A frame that was skipped on purpose has no record, and neither has one that was lost. So the
    reader calls `see` for each frame, and `take` for those that it hands on, of which a camera may
    yet drop some. The rest come to `for_records`, which may be called on another thread.

    Attributes:
        step: The time between the last two frames.
        untaken: The spans since the last frame that was handed on.
        unrecorded: The spans since the last record.
    """

    step: float = 0.0
    untaken: list[Span] = []
    unrecorded: list[Span] = []

    def see(self, seconds: float, frame_seconds: float) -> None:
        if self.untaken:
            first, last = self.untaken[-1]
            usual, self.step = max(frame_seconds, self.step), seconds - last
            if not is_gap(self.step, usual):
                self.untaken[-1] = first, seconds
                return
        self.untaken.append((seconds, seconds))

    def take(self) -> list[Span]:
        """The spans since the last call, up to the frame that has just been seen."""
        spans, last = self.untaken, self.untaken[-1][1]
        self.untaken = [(last, last)]
        return spans

    def for_records(
        self, taken: Iterable[Sequence[Span]], places: Iterable[int], *, is_live: bool
    ) -> dict[int, list[Span]]:
        """The `watched` of a batch's records, by their index, where they need one.

        `taken` has the spans of each frame, and the frames at `places` get records. A record needs
        spans after a gap. A camera's needs them after any pause, since the records before it may
        be deleted, or lost to a full disk.
        """
        indices, watched = {place: index for index, place in enumerate(places)}, {}
        for place, own in enumerate(taken):
            spans = self.unrecorded
            for first, last in own:
                is_near = spans and first - spans[-1][1] <= BRIDGED_SECONDS
                spans.append((spans.pop()[0] if is_near else first, last))
            if own and place in indices:
                first, last = spans[-1]
                if len(spans) > 1 or (is_live and last - first > BRIDGED_SECONDS):
                    watched[indices[place]] = [(round(a, 6), round(b, 6)) for a, b in spans]
                self.unrecorded = [(last, last)]
        return watched
