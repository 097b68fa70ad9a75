"""Progress while models load and while frames flow, and the closing table."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from pathlib import Path

from rich import box
from rich.console import Console
from rich.status import Status
from rich.table import Column, Table

from ..stats import RunSummary, SourceStats
from ..util import progress_bar as bars
from ..util.progress import PROGRESS
from .common import messages, plain

_MAX_ROWS = 20
_MAX_LABELS = 4
_LINE_SECONDS = 5.0


class _ProgressHandler(logging.Handler):
    """Shows the log's records of progress: each beside a spinner, or else a line now and then."""

    def __init__(self, spinner: Status | None) -> None:
        super().__init__()
        self._spinner, self._last_record, self._line_due = spinner, -math.inf, 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno != PROGRESS:
            return
        text, now = plain(record.getMessage()), time.monotonic()
        if self._spinner:
            self._spinner.update(text)
        elif now > self._last_record + _LINE_SECONDS:
            # A new load, which deserves no line if it is quick.
            self._line_due = now + _LINE_SECONDS
        elif now >= self._line_due:
            self._line_due = now + _LINE_SECONDS
            messages.print(text, soft_wrap=True)
        self._last_record = now


@contextmanager
def loading_progress(*, animated: bool) -> Iterator[None]:
    """Inside `reporting`: show how far models have loaded. Only a terminal is animated."""
    spinner = messages.status("Starting", speed=0.5, refresh_per_second=4)
    logger = logging.getLogger("videoinfer")
    animated &= messages.is_terminal
    handler, level = _ProgressHandler(spinner if animated else None), logger.level
    logger.addHandler(handler)
    logger.setLevel(PROGRESS)
    try:
        with spinner if animated else nullcontext():
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def progress_bar(progress: bars.GetProgress) -> AbstractContextManager[None]:
    return bars.progress_bar(progress, messages, transient=True)


def _visits(zone: Counter[str]) -> str:
    """Without a tracker, objects are inside and yet no entry is counted."""
    if zone["most"] and not zone["entered"]:
        return "entries need a tracker"
    return f"{zone['entered']:,} entered"


def _commonest(what: str, reasons: list[str | None]) -> list[str]:
    return [f"{n:,} {what}: {why}" for why, n in Counter(filter(None, reasons)).most_common(3)]


def _outputs(sources: Collection[SourceStats]) -> list[str]:
    """Lines and zones of one name are summed over the sources."""
    totals = defaultdict[tuple[str, str], Counter[str]](Counter)
    for source in sources:
        for kind in ("line", "zone"):
            for name, counts in getattr(source, f"{kind}s").items():
                totals[kind, name].update(counts)
    lines = [
        f"line {name}: {n['in']:,} in, {n['out']:,} out"
        if kind == "line"
        else f"zone {name}: {_visits(n)}, {n['occupancy']:,} inside at the end"
        for (kind, name), n in islice(totals.items(), _MAX_ROWS)
    ]
    if still := sum(source.still for source in sources):
        lines.append(f"{still:,} still frames were skipped")
    videos = [video for source in sources for video in source.videos]
    encoders = Counter((v.encoder, v.software_reason) for v in videos if v.encoder)
    for (encoder, reason), count in encoders.most_common(3):
        how = f"{encoder}, in software: {reason}" if reason else encoder
        lines.append(f"Videos: {count:,} encoded by {how}")
    if dropped := sum(video.dropped for video in videos):
        lines.append(f"{dropped:,} frames are missing from videos")
    return lines


def print_closing_table(
    summary: RunSummary, label_counts: Mapping[str, Counter[str]], out: Path
) -> None:
    console, sources = Console(highlight=False), summary.sources
    columns = Column("Source", overflow="fold"), "Status", "Decoder"
    count_column = Column("Frames", justify="right")
    table = Table(*columns, count_column, "Objects", box=box.SIMPLE_HEAD, pad_edge=False)
    troubled_first = sorted(sources, key=lambda name: sources[name].status == "ok")
    for name in troubled_first[:_MAX_ROWS]:
        source, counts = sources[name], label_counts.get(name, Counter())
        objects = [f"{count:,} {label}" for label, count in counts.most_common(_MAX_LABELS)]
        table.add_row(
            plain(name),
            plain(source.status, "green" if source.status == "ok" else "red"),
            source.decoder or "",
            f"{source.processed:,}",
            plain(", ".join(objects + ["..."] * (len(counts) > _MAX_LABELS))),
        )
    if len(sources) > _MAX_ROWS:
        table.add_row(f"and {len(sources) - _MAX_ROWS:,} more")
    console.print(table)

    statuses = Counter(source.status for source in sources.values())
    models = summary.models
    lines = [f"{summary.device['name']}: {summary.device['description']}"] + [
        f"{name}: {model.engine} on {model.device} {', '.join(model.input_sizes)}".rstrip()
        for name, model in islice(models.items(), _MAX_ROWS)
    ]
    if len(models) > _MAX_ROWS:
        lines.append(f"and {len(models) - _MAX_ROWS:,} more models")
    if skipped := sum(source.crops_skipped for source in sources.values()):
        lines.append(f"{skipped:,} crops were over max_crops and skipped")
    if full := sum(source.at_max_objects for source in sources.values()):
        lines.append(f"{full:,} images reached max_objects, and may have had more")
    if dropped := sum(source.dropped for source in sources.values()):
        lines.append(f"{dropped:,} frames of live sources were dropped")
    lines += [
        f"{name}: {counts.delivered:,} delivered, {counts.dropped:,} dropped, "
        f"{counts.errors:,} refused" + f", {counts.stored:,} waiting on disk" * bool(counts.stored)
        for name, counts in islice(summary.publishers.items(), _MAX_ROWS)
    ]
    lines += _commonest("decoded in software", [own.software_reason for own in sources.values()])
    sequential = [own.sequential_reason for own in sources.values()]
    lines += _commonest("decoded whole, by one decoder", sequential)
    if shared := sum(source.decoders > 1 for source in sources.values()):
        lines.append(f"{shared:,} decoded in parts, side by side")
    if workers := summary.workers:
        deaths = f"; {workers['deaths']:,} died" if workers["deaths"] else ""
        lines.append(f"Workers: {workers['count']:,}{deaths}")
    lines += _outputs(sources.values())
    if summary.processed:
        frames = "frame" if summary.processed == 1 else "frames"
        lines.append(
            f"{summary.processed:,} {frames} in {summary.seconds:.1f} s: "
            f"{summary.processed_per_second:,.1f} frames/s, limited by {summary.limited_by}"
        )
    lines.append(
        f"{', '.join(f'{n:,} {status}' for status, n in statuses.items())}. Results are in {out}"
    )
    console.print(plain("\n".join(lines)), soft_wrap=True)
