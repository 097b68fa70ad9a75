"""What a coordinator knows of each source, from the reports of whichever worker has it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ...runtime.file_source import unread_report
from ...runtime.source import STOPPED
from ...sources.spec import SourceSpec
from ..checkpoint_store import SourceEntry
from .messages import Status

Report = dict[str, Any]


class Tallies:
    """
    Args:
        entries: From which the job's sources begin.

    Attributes:
        processed: By this job, with no frame counted twice.
        files_done: With the shares of those that are under way.
    """

    def __init__(self, entries: Mapping[str, SourceEntry]) -> None:
        self.reports: dict[str, Report] = {}
        self.labels: dict[str, Counter[str]] = {}
        self.processed = 0
        self.files_done = 0.0
        self._counted = {name: _stored(e).get("processed", 0) for name, e in entries.items()}
        self._shares = {name: 0.0 for name, entry in entries.items() if not entry.history}
        self._ended: set[str] = set()
        # A camera's videos and labels under workers that have died, which its history lacks.
        self._earlier_lives: dict[str, tuple[list[Report], Counter[str]]] = {}

    def add_file(self, name: str) -> None:
        self._shares[name] = 0.0

    def update(self, status: Status) -> None:
        for name, report in status.summary["sources"].items():
            if name not in self._ended:
                self._set(name, report, status.labels.get(name, {}), status.shares.get(name, 0))

    def end(self, name: str, report: Report, labels: Mapping[str, int]) -> None:
        self._set(name, report, labels, 1)
        self._ended.add(name)

    def rewind(self, source: SourceSpec, entry: SourceEntry) -> None:
        """Its worker has died."""
        name = source.name
        self._ended.discard(name)
        if not source.is_live:
            self._set(name, _stored(entry), entry.labels, self._shares[name])
        elif name in self.reports:
            self._earlier_lives[name] = self.reports[name].get("videos", []), self.labels[name]

    def give_up(self, name: str, message: str) -> Report:
        """After `rewind`."""
        report = self.reports.get(name) or unread_report(message)
        report = report | {"status": "failed", "message": message, "finished": False}
        self._earlier_lives.pop(name, None)
        self.end(name, report, self.labels.get(name, {}))
        return report

    def _set(self, name: str, report: Report, labels: Mapping[str, int], share: float) -> None:
        self.labels[name] = Counter(labels)
        if earlier := self._earlier_lives.get(name):
            if videos := earlier[0] + report.get("videos", []):
                report = report | {"videos": videos}
            self.labels[name].update(earlier[1])
        self.reports[name], processed = report, report.get("processed", 0)
        self.processed += processed - self._counted.get(name, 0)
        self._counted[name] = processed
        if name in self._shares:
            self.files_done += share - self._shares[name]
            self._shares[name] = share

    def final(self, entries: Mapping[str, SourceEntry], interruption: str) -> dict[str, Report]:
        """For each of these sources, also if no worker has had the last word on it."""
        reports = {}
        for name, entry in entries.items():
            report, message = self.reports.get(name) or _stored(entry), f"{name}: {interruption}"
            if "status" not in report:
                report = unread_report(message)
            elif report["status"] in ("waiting", "running") or name not in self.reports:
                status = "partial" if report["processed"] else "failed"
                report = report | {"status": status, "message": message, "finished": False}
                report["failed"] = report["frames"] - sum(
                    report[key] for key in ("processed", "skipped", "dropped")
                )
            elif name not in self._ended and report["message"]:
                report = report | {"message": report["message"].replace(STOPPED, interruption)}
            reports[name] = report
        return reports


def _stored(entry: SourceEntry) -> Report:
    """The report of the frames that need no reading again."""
    if entry.history:
        return entry.history.report
    return entry.report if entry.checkpoint else {}
