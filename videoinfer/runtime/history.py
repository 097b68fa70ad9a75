"""What a live source carries over from earlier runs, so that its ids and totals go on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from ..analytics.figures import CountOptions, CountTotals
from ..sinks.base import ResultBatch

# Each tracker of a source numbers from its own multiple of this, so ids never depend on timing.
IDS_A_TRACKER = 10**9
# After a crash, ids may have reached a broker or a client without reaching the disk.
IDS_SKIPPED_AFTER_CRASH = 10_000
OUTCOMES = "processed", "skipped", "dropped", "failed"
_COUNTS = *OUTCOMES, "frames", "crops_skipped", "at_max_objects", "still", "reconnects"


class Totals(msgspec.Struct, frozen=True):
    """A line's or zone's counts. Without `points`, they hold for any figure of that name."""

    counts: dict[str, float]
    points: tuple[tuple[float, float], ...] | None = None


class CameraHistory(msgspec.Struct):
    """A live source's past. It is stored: see docs/resuming.md.

    Attributes:
        next_id: No tracker has counted this far from its multiple of `IDS_A_TRACKER`.
        totals: By kind of figure, and then by name.
        report: Its latest part of the summary.
    """

    next_id: int = 0
    totals: dict[str, dict[str, Totals]] = {}
    report: dict[str, Any] = {}

    def add(self, records: ResultBatch) -> None:
        """Take in the ids and totals of the source's next records."""
        ids = records.objects.tracker_id
        if ids is not None and len(ids := ids[ids >= 0]):
            self.note_id(int((ids % IDS_A_TRACKER).max()))
        for extra in records.extras.values():
            # A rule may have dropped the object.
            for event in extra.get("events", ()):
                self.note_id(event.get("track_id"))
        if records.frames:
            self.note_tallies(records.tallies, -1)

    def note_id(self, track: object) -> None:
        if type(track) is int and track >= 0:
            self.next_id = max(self.next_id, track % IDS_A_TRACKER + 1)

    def note_tallies(self, tallies: Sequence[CountTotals], frame: int) -> None:
        for tally in tallies:
            figure = tally.figure
            totals = Totals(tally.totals(frame), figure.points)
            self.totals.setdefault(figure.KIND, {})[figure.name] = totals

    def counts_of(self, figure: CountOptions) -> dict[str, float]:
        """What a new counter starts from: nothing if the figure has moved, and nobody inside."""
        totals = self.totals.get(figure.KIND, {}).get(figure.name)
        if not totals or totals.points not in (None, figure.points):
            return {}
        return {name: count for name, count in totals.counts.items() if name != "occupancy"}

    def added_to(self, report: dict[str, Any]) -> dict[str, Any]:
        """A run's report, with the frames of the runs before it."""
        return report | {key: report[key] + self.report.get(key, 0) for key in _COUNTS}

    def final_report(self) -> dict[str, Any]:
        """Its part of a summary while it does not run."""
        report = self.report | {"state": "ended", "processed_per_second": 0.0}
        if report.get("status") == "running":
            report["status"] = "partial" if report["message"] else "ok"
        return report | {
            f"{kind}s": {name: totals.counts for name, totals in by_name.items()}
            for kind, by_name in self.totals.items()
        }
