"""One self-contained HTML page about an output folder."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import writing
from ...util.cache import write_atomically
from ..inventory import Inventory, LenientSummary, prepare_out
from .cards import SourceCard
from .charts import COLOURS, charts
from .events import DWELL_BOUNDS
from .rendering import render_page
from .thumbnails import crop_thumbnail
from .totals import FolderTotals, SourceTotals

_MAX_LISTED = {"problems": 100, "sources": 500, "rows": 30}
# The order of problems, worst first. Any other status comes last.
_RANKS = {"failed": -4, "partial": -3, "unfinished": -2, "waiting": -1}


class Problem(NamedTuple):
    """An item of the page's "Needs attention"."""

    name: str
    status: str
    message: str


class HtmlReport:
    """The report on a folder. Creating it lists the files, and `write` reads the records."""

    def __init__(self, folder: Path) -> None:
        self._inventory = Inventory(folder)
        self._totals = FolderTotals(self._inventory)
        self.progress = self._inventory.progress

    def write(self, out: Path) -> None:
        """Raises OutputError."""
        prepare_out(out, ".html", ".htm")
        self._totals.read()
        page = render_page("report", self._contents(), self._inventory.zone)
        with writing(out):
            write_atomically(out, page)

    def _contents(self) -> dict[str, Any]:
        inventory, totals = self._inventory, self._totals
        labels = [label for label, _ in totals.whole.objects.most_common(COLOURS)]
        crops = []
        for crop in totals.events.crops():
            if thumbnail := crop_thumbnail(inventory.folder, crop.path):
                crops.append((crop, thumbnail))
            else:
                reason = "Sampled crops that are missing, damaged or outside the folder"
                inventory.omissions.add(reason, crop.path)
        problems = [problem for row in totals.rows for problem in _problems(row)]
        return {
            "title": Path(os.path.realpath(inventory.folder)).name,
            "now": time.time(),
            "whole": totals.whole,
            "events": totals.events,
            "texts": totals.texts,
            "statuses": Counter(row.source.status for row in totals.rows),
            "problems": sorted(problems, key=lambda problem: _RANKS.get(problem.status, 0)),
            "labels": labels,
            "timelines": {
                title: charts(histogram, labels)
                for title, histogram in sorted(totals.histograms.items())
                if histogram.bins
            },
            "crops": crops,
            "cards": [SourceCard.of(counts, labels) for counts in totals.detailed],
            "pruned": [source for source in inventory.sources if source.lacks_oldest],
            "running_totals": totals.running,
            "rows": sorted(totals.rows, key=lambda row: -row.objects),
            "runs": [_run(summary) for summary in inventory.summaries],
            "omissions": inventory.omissions,
            "limit": _MAX_LISTED,
            "dwell_bounds": DWELL_BOUNDS,
        }


def _problems(row: SourceTotals) -> Iterator[Problem]:
    name, status, stats = row.source.name, row.source.status, row.source.stats
    message = ((stats and stats.message) or "").removeprefix(f"{name}: ")
    if row.failed_frames and not message:
        message = f"{row.failed_frames:,} frame(s) failed, the first with: {row.first_error}"
    if status == "unfinished" and not message:
        message = "It is still being read, or its job was cut short."
    if message or status in ("failed", "partial"):
        yield Problem(name, status, message)
    for video in stats.videos if stats else ():
        if video.message:
            yield Problem(name, status, f"Its video: {video.message}")


def _run(summary: LenientSummary) -> dict[str, Any]:
    sources = summary.sources.values()
    videos = [video for stats in sources for video in stats.videos]
    outcomes = {
        "processed": sum(stats.processed for stats in sources),
        "skipped": sum(stats.skipped - stats.still for stats in sources),
        "skipped as still": sum(stats.still for stats in sources),
        "dropped": sum(stats.dropped for stats in sources),
        "failed": sum(stats.failed for stats in sources),
    }
    return {
        "summary": summary,
        "outcomes": outcomes,
        "decoders": Counter(stats.decoder for stats in sources if stats.decoder),
        "encoders": Counter((v.encoder, v.software_reason) for v in videos if v.encoder),
        "missing_from_videos": sum(video.dropped for video in videos),
    }
