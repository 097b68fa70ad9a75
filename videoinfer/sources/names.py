"""The names of sources, which become files below the output folder."""

import os
import re
import time
import unicodedata
from collections.abc import Iterable
from pathlib import PurePosixPath

from ..errors import SettingsError

# A file's name may have 255 bytes, and endings such as a live source's start time need the rest.
MAX_PART_BYTES = 200
MAX_NAME_BYTES = 1000
_MAX_DERIVED_BYTES = 230

VIDEO_ENDING, TABLE_ENDING = ".annotated.mp4", ".parquet"
CROPS_ENDING, CLIPS_ENDING, THUMBNAILS_ENDING = ".crops", ".clips", ".thumbnails"
# Without those of clips and thumbnails: stored source names may have folders with these endings,
# which is harmless, since no source's results are named like a clip or a thumbnail.
_RESULT_ENDINGS = ".jsonl", VIDEO_ENDING, CROPS_ENDING, TABLE_ENDING

# After a live source's stamp: the first frame, the track, and what tells the models apart.
THUMBNAIL_STEM = r"[0-9]+-(?:[0-9]+|scene)-[0-9a-f]{8}"
_ANY_STAMP = "(?:[0-9]{8}T[0-9]{6}Z-)?"
_CLIP = re.compile(rf"{re.escape(CLIPS_ENDING)}/{_ANY_STAMP}[0-9]+(-[0-9]+)*\.mp4$")
_THUMBNAIL = re.compile(rf"{re.escape(THUMBNAILS_ENDING)}/{_ANY_STAMP}{THUMBNAIL_STEM}\.jpg$")
_UNFIT = re.compile(r"[\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def is_result_file(file_name: str) -> bool:
    """Whether a job writes files with such a name."""
    lower = file_name.lower()
    has_ending = lower.removesuffix(".part").endswith(_RESULT_ENDINGS)
    return has_ending or lower in ("summary.json", "report.html", ".videoinfer")


def is_clip(path: str) -> bool:
    """Whether a job writes the clips of events at such paths."""
    return bool(_CLIP.search(path))


def is_thumbnail(path: str) -> bool:
    """Whether a job writes the thumbnails of its index at such paths."""
    return bool(_THUMBNAIL.search(path))


def utc_stamp(wall_time: float) -> str:
    """What tells apart the files of a live source."""
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(wall_time))


def printable(name: str) -> str:
    """A file name as valid text, even if its bytes are not UTF-8."""
    return os.fsencode(name).decode(errors="replace")


def name_key(name: str) -> str:
    """Equal for names that some file system takes for one."""
    return unicodedata.normalize("NFC", name.casefold())


def quoted(text: str) -> str:
    """A user's text for a message, unless it may be a misplaced URL, or a piece of one."""
    if "://" in text or "@" in text:
        return "(not shown, since it may hold a password)"
    return repr(text if len(text) <= 80 else text[:77] + "...")


def check_name(name: str) -> str:
    """`name`, or SettingsError if its results would be hidden or outside the output folder."""
    if not isinstance(name, str):
        raise SettingsError(f"a source's name must be text, not {type(name).__name__}")
    if problem := _problem(name):
        raise SettingsError(f"the name {quoted(name)} {problem}")
    return name


def _problem(name: str) -> str | None:
    if not name.strip():
        return "is empty"
    if _UNFIT.search(name):
        return "has a backslash or a control character; use / for sub-folders"
    if len(name.encode()) > MAX_NAME_BYTES:
        return f"is longer than {MAX_NAME_BYTES} bytes"
    parts = name.split("/")
    if not all(parts):
        return "starts or ends with a slash, or has two together; give a name such as gate/north"
    if any(part.startswith(".") for part in parts):
        return "has a part that starts with a dot, which would hide or misplace its results"
    if any(len(part.encode()) > MAX_PART_BYTES for part in parts):
        return f"has a part that is longer than {MAX_PART_BYTES} bytes"
    if any(map(is_result_file, parts[:-1])):
        return "has a folder that is named like a file of results"
    return None


def _made_fit(wanted: str) -> str:
    *folders, file = _UNFIT.sub("_", wanted).split("/")
    file = file.encode()[-_MAX_DERIVED_BYTES:].decode(errors="ignore")
    # A folder called a.mp4.jsonl would stand where the results of a.mp4 belong.
    parts = [*(folder + "~" * is_result_file(folder) for folder in folders), file]
    return "/".join("_" + part[1:] if part[:1] in ("", ".") else part for part in parts)


class Names:
    """Gives out names that stay distinct on file systems that ignore letter case."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name_key(name) in self._uses

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            del self._uses[name_key(name)]

    def claim(self, wanted: str) -> str:
        """`wanted`, changed as little as will make it distinct and fit for the output folder."""
        name = wanted = _made_fit(wanted)
        key = name_key(wanted)
        while name in self:
            self._uses[key] += 1
            suffix = PurePosixPath(wanted).suffix
            name = f"{wanted.removesuffix(suffix)}~{self._uses[key]}{suffix}"
        self._uses[name_key(name)] = 1
        return name
