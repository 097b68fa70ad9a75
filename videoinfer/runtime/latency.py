"""How long a live source's frames took, from their packets' arrival to their results."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

BOUNDS_SECONDS = (0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 1, 2, 5)


class Latencies:
    """A histogram. `counts` has one entry for each bound, and one for all above the last."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_SECONDS) + 1)
        self.total_seconds = 0.0
        self.worst_seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_SECONDS, seconds)] += 1
        self.total_seconds += seconds
        if seconds > self.worst_seconds:
            self.worst_seconds = seconds

    @classmethod
    def joined(cls, parts: Iterable[Latencies]) -> Latencies:
        whole = cls()
        for part in parts:
            whole.counts = [a + b for a, b in zip(whole.counts, part.counts, strict=True)]
            whole.total_seconds += part.total_seconds
            whole.worst_seconds = max(whole.worst_seconds, part.worst_seconds)
        return whole

    def report(self) -> dict[str, float] | None:
        """Each percentile is the bound of its bucket, so it errs on the high side."""
        below = list(accumulate(self.counts))
        if not below[-1]:
            return None
        bounds = [min(bound, self.worst_seconds) for bound in (*BOUNDS_SECONDS, float("inf"))]
        figures = {
            f"p{rank}": bounds[bisect_left(below, below[-1] * rank / 100)] for rank in (50, 99)
        }
        figures |= {"mean": self.total_seconds / below[-1], "max": self.worst_seconds}
        return {name: round(seconds, 4) for name, seconds in figures.items()}
