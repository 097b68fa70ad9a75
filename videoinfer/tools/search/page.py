"""One self-contained HTML page of a search's hits."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import tzinfo
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from ...errors import writing
from ...retrieval.hit import Hit
from ...sinks.index.search_page import earliest_end, page_paths
from ...util.cache import write_atomically
from ..report.formats import clock_time, video_time
from ..report.rendering import render_page
from ..report.thumbnails import Thumbnail, crop_thumbnail, picture_thumbnail


class _Row(NamedTuple):
    """A hit as the page shows it. `clip` is a URL."""

    hit: Hit
    when: str
    thumbnail: Thumbnail | None
    clip: str | None


class Query(NamedTuple):
    """What was sought, as it is shown: its words or its picture's name, and its filters."""

    title: str
    picture: NDArray[np.uint8] | None
    filters: Mapping[str, str]


def seen_when(hit: Hit, zone: tzinfo) -> str:
    """By the clock if its source has one, and otherwise as a player shows it."""
    if hit.wall_start is None or hit.wall_end is None:
        start, end = video_time(hit.start), video_time(hit.end)
    else:
        start, end = clock_time(hit.wall_start, zone), clock_time(hit.wall_end, zone)
    day = start[: start.find(" ") + 1]
    return start if start == end else f"{start} to {end.removeprefix(day)}"


def write_page(
    folder: Path,
    query: Query,
    hits: Sequence[Hit],
    clips: Sequence[Path | None],
    notes: Sequence[str],
    zone: tzinfo,
) -> Path:
    """Into the folder if it can, and otherwise into the cache. Raises OutputError."""
    real = Path(os.path.realpath(folder))
    thumbnails = [crop_thumbnail(folder, hit.thumbnail) for hit in hits]
    ends = [hit.wall_end for hit in hits if hit.is_live and hit.wall_end]
    example = None if query.picture is None else picture_thumbnail(query.picture)

    def write(path: Path, mode: int) -> Path:
        rows = [
            _Row(hit, seen_when(hit, zone), thumbnail, _link(clip, path))
            for hit, thumbnail, clip in zip(hits, thumbnails, clips, strict=True)
        ]
        sought = {"title": query.title, "example": example, "filters": query.filters}
        contents = {**sought, "folder": real.name, "rows": rows, "notes": notes, "ends": ends}
        write_atomically(path, render_page("search", contents, zone), mode)
        return path

    own, cached = page_paths(folder)
    with suppress(OSError):
        if not os.path.lexists(own) or earliest_end(own) is not None:
            return write(own, 0o666)
    with writing(cached):
        cached.parent.mkdir(parents=True, exist_ok=True)
        # Not everyone who can read the cache may be allowed to see the folder.
        return write(cached, 0o600)


def _link(clip: Path | None, page: Path) -> str | None:
    """Relative, so that the two can be moved together."""
    if not clip:
        return None
    relative = os.path.relpath(os.path.realpath(clip), os.path.realpath(page.parent))
    return quote(os.fsencode(relative))
