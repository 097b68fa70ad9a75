"""Saves a clip of each hit."""

import filecmp
import logging
import os
import re
import tempfile
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from ...errors import OutputError, SourceError, writing
from ...retrieval.hit import Hit
from ...sources.names import utc_stamp
from ...util.progress import PROGRESS
from .excerpt import write_excerpt
from .footage import Footage

log = logging.getLogger(__name__)

# Before and after a hit, since a scene or a track may be brief. Records round their times.
_MARGIN_SECONDS = 1.001
_MAX_NAME_BYTES = 150


def save_clips(folder: Path, hits: Sequence[Hit], out: Path) -> list[Path | None]:
    """None for a hit that can have none, and the log says why. Raises OutputError."""
    if os.path.lexists(out) and not os.path.isdir(out):
        raise OutputError(f"cannot write clips into {out}: --clips takes the name of a folder")
    if (footage := Footage(folder)).is_joined_folder(out):
        raise OutputError(f"cannot write clips into {out}: --join would take them for its footage")
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    clips: list[Path | None] = []
    for place, hit in enumerate(hits, 1):
        log.log(PROGRESS, "Cutting clip %d of %d", place, len(hits))
        try:
            clips.append(_save(footage, hit, out, place))
        except OutputError:
            raise
        except OSError as error:
            log.warning("Hit %d, in %s, has no clip: %s.", place, hit.source, error)
            clips.append(None)
    return clips


def _save(footage: Footage, hit: Hit, out: Path, place: int) -> Path:
    files, span = footage.files_of(hit), (hit.start - _MARGIN_SECONDS, hit.end + _MARGIN_SECONDS)
    with writing(out):
        scratch = tempfile.TemporaryDirectory(prefix=".", dir=out)
    with scratch:
        made = Path(scratch.name, "clip.mp4")
        first, end = write_excerpt(files, span, made) or (0, -1)
        if first > hit.end + _MARGIN_SECONDS / 2 or end < hit.start:
            raise SourceError(
                "nothing was recorded then, or that recording has been deleted"
                if hit.is_live
                else "its file no longer has those seconds"
            )
        if first > hit.start + _MARGIN_SECONDS or end < hit.end - _MARGIN_SECONDS:
            missing = max(0, first - hit.start) + max(0, hit.end - end)
            log.warning(
                "The clip of hit %d lacks %.0f s, of which there is no video.", place, missing
            )
        with writing(out):
            return _keep(made, out, _stem(hit))


def _stem(hit: Hit) -> str:
    source = re.sub(r"[^\w.-]", "_", hit.source).encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")
    when = f"{hit.start:.0f}s" if hit.wall_start is None else utc_stamp(hit.wall_start)
    what = "scene" if hit.track_id is None else f"track{hit.track_id}"
    return f"{source.lstrip('.-')}-{when}-{what}"


def _keep(made: Path, out: Path, stem: str) -> Path:
    """No file is replaced, and an earlier search's clip is not saved twice."""
    paths = (out / (f"{stem}-{n}.mp4" if n > 1 else f"{stem}.mp4") for n in count(1))
    while os.path.lexists(path := next(paths)):
        if os.path.isfile(path) and filecmp.cmp(made, path, shallow=False):
            return path
    return made.rename(path)
