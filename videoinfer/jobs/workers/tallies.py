"""What a coordinator knows of each source, from the reports of whichever worker has it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ...media.sources import Source
from ...runtime.file_run import unread_report
from ...runtime.source import STOPPED
from ..ledger import Entry
from .messages import Status

Report = dict[str, Any]
_COUNTS = (
    "frames processed skipped dropped failed crops_skipped at_max_objects still reconnects "
    "in out entered left dwell_seconds"
).split()


class Tallies:
    """
    Args:
        files: The entries from which the job's files begin.

    Attributes:
        processed: By this job, with no frame counted twice.
        files_done: With the shares of those that are under way.
    """

    def __init__(self, files: Mapping[str, Entry]) -> None:
        self.reports: dict[str, Report] = {}
        self.labels: dict[str, Counter[str]] = {}
        self.processed = 0
        self.files_done = 0.0
        self._counted = {name: _stored(entry).get("processed", 0) for name, entry in files.items()}
        self._shares = dict.fromkeys(files, 0.0)
        self._ended: set[str] = set()
        # A camera counts from nothing again in each worker.
        self._earlier_lives: dict[str, tuple[Report, Counter[str]]] = {}

    def update(self, status: Status) -> None:
        for name, report in status.summary["sources"].items():
            if name not in self._ended:
                self._set(name, report, status.labels.get(name, {}), status.shares.get(name, 0))

    def end(self, name: str, report: Report, labels: Mapping[str, int]) -> None:
        self._set(name, report, labels, 1)
        self._ended.add(name)

    def rewind(self, source: Source, entry: Entry) -> None:
        """Its worker has died."""
        name = source.name
        self._ended.discard(name)
        if not source.is_live:
            self._set(name, _stored(entry), entry.labels, self._shares[name])
        elif name in self.reports:
            self._earlier_lives[name] = self.reports[name], self.labels[name]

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
            report = _following(earlier[0], report)
            self.labels[name].update(earlier[1])
        self.reports[name], processed = report, report.get("processed", 0)
        self.processed += processed - self._counted.get(name, 0)
        self._counted[name] = processed
        if name in self._shares:
            self.files_done += share - self._shares[name]
            self._shares[name] = share

    def final(self, entries: Mapping[str, Entry], interruption: str) -> dict[str, Report]:
        """For each of these sources, also if no worker has had the last word on it."""
        reports = {}
        for name, entry in entries.items():
            report, message = self.reports.get(name) or _stored(entry), f"{name}: {interruption}"
            if not report:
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


def _following(earlier: Report, report: Report) -> Report:
    """A camera's report, or a line's or zone's, with what it counted under earlier workers."""
    whole = earlier | report
    for key in earlier.keys() & report.keys():
        before, now = earlier[key], report[key]
        if key in _COUNTS:
            whole[key] = round(before + now, 3)
        elif key == "most":
            whole[key] = max(before, now)
        elif key == "videos":
            whole[key] = before + now
        elif key in ("lines", "zones"):
            whole[key] = before | {n: _following(before.get(n, {}), now[n]) for n in now}
    return whole


def _stored(entry: Entry) -> Report:
    """The report of the frames that need no reading again."""
    return entry.report if entry.checkpoint else {}
