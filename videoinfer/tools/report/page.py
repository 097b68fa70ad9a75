"""Chooses what the page shows, within bounds, and fills in its template."""

from __future__ import annotations

import base64
import hashlib
import os
import time
from collections import Counter
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from ...errors import OutputError, writing
from ...sinks.stored import Summary
from ...util.cache import write_atomically
from . import wording
from .charts import COLOURS, charts
from .counting import Row, Totals
from .events import DWELL_BOUNDS_SECONDS
from .inventory import Inventory
from .thumbnails import crop_thumbnail, source_thumbnail

_MOST = {"problems": 100, "sources": 500, "rows": 30}
_WORST_FIRST = ["failed", "partial", "unfinished", "waiting"]


class Problem(NamedTuple):
    name: str
    status: str
    message: str


class Report:
    """Creating it looks the folder over, and `write` reads the records.

    Raises:
        SettingsError: If the folder has no results, or they are of a later format.
    """

    def __init__(self, folder: Path) -> None:
        self._inventory = Inventory(folder)
        self._totals = Totals(self._inventory)

    def progress(self) -> tuple[float, int]:
        """The share that has been read, and how many records that is. Safe from any thread."""
        totals = self._totals
        return min(1, totals.bytes_read / max(1, self._inventory.size)), totals.records_read

    def write(self, out: Path) -> None:
        """Raises OutputError."""
        with writing(out):
            if out.exists() and not out.is_file():
                raise OutputError(f"cannot write {out}: --out takes the name of a file")
            out.parent.mkdir(parents=True, exist_ok=True)
        self._totals.read()
        page = _render(self._contents())
        with writing(out):
            write_atomically(out, page.encode(errors="replace"))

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
        cards = [
            {
                "row": row,
                "events": counts.events,
                "picture": source_thumbnail(row.source),
                "chart": charts(counts.timeline, labels, in_utc=row.source.is_live)[0],
            }
            for row, counts in totals.detailed
        ]
        problems = [problem for row in totals.rows for problem in _problems(row)]
        return {
            "title": Path(os.path.realpath(inventory.folder)).name,
            "now": time.time(),
            "whole": totals.whole,
            "events": totals.events,
            "statuses": Counter(row.source.status for row in totals.rows),
            "problems": sorted(problems, key=lambda problem: _rank(problem.status)),
            "labels": labels,
            "timelines": {
                is_live: charts(timeline, labels, in_utc=is_live)
                for is_live, timeline in totals.timelines.items()
                if timeline.steps
            },
            "crops": crops,
            "cards": cards,
            "rows": sorted(totals.rows, key=lambda row: -row.objects),
            "runs": [_run(summary) for summary in inventory.summaries],
            "omissions": inventory.omissions.by_reason,
        }


def _rank(status: str) -> int:
    return _WORST_FIRST.index(status) if status in _WORST_FIRST else len(_WORST_FIRST)


def _problems(row: Row) -> Iterator[Problem]:
    name, status, state = row.source.name, row.source.status, row.source.state
    message = ((state and state.message) or "").removeprefix(f"{name}: ")
    if row.failed_frames and not message:
        message = f"{row.failed_frames:,} frame(s) failed, the first with: {row.first_error}"
    if status == "unfinished" and not message:
        message = "It is still being read, or its job was cut short."
    if message or status in ("failed", "partial"):
        yield Problem(name, status, message)
    for video in state.videos if state else ():
        if video.message:
            yield Problem(name, status, f"Its video: {video.message}")


def _run(summary: Summary) -> dict[str, Any]:
    states = summary.sources.values()
    videos = [video for state in states for video in state.videos]
    fates = {
        "processed": sum(state.processed for state in states),
        "skipped": sum(state.skipped - state.still for state in states),
        "skipped as still": sum(state.still for state in states),
        "dropped": sum(state.dropped for state in states),
        "failed": sum(state.failed for state in states),
    }
    return {
        "summary": summary,
        "fates": fates,
        "decoders": Counter(state.decoder for state in states if state.decoder),
        "encoders": Counter((v.encoder, v.software_reason) for v in videos if v.encoder),
        "missing_from_videos": sum(video.dropped for video in videos),
    }


def _render(contents: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for show in (wording.number, wording.duration, wording.video_time, wording.utc):
        environment.filters[show.__name__] = show
    sheets = "server/static/base.css", "jobs/report/templates/report.css"
    style = "".join(files("videoinfer").joinpath(sheet).read_text("utf-8") for sheet in sheets)
    return environment.get_template("report.html").render(
        contents,
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        most=_MOST,
        dwell_bounds=DWELL_BOUNDS_SECONDS,
    )
