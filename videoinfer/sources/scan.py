"""The videos and images below a folder, and an account of everything else."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .names import CROPS_ENDING, is_result_file, printable

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset(
    ".apng .bmp .jfif .jpe .jpeg .jpg .mpo .pgm .png .ppm .tif .tiff .webp".split()
)
_SUFFIXES = IMAGE_SUFFIXES | frozenset(
    ".264 .265 .3g2 .3gp .3gpp .asf .av1 .avc .avi .dav .divx .dv .f4v .flv .gif .h264 .h265 .hevc "
    ".ifv .ivf .m1v .m2t .m2ts .m2v .m4v .mjpeg .mjpg .mkv .mod .mov .mp4 .mpe .mpeg .mpg .mts "
    ".mxf .obu .ogv .qt .rm .rmvb .tod .trp .ts .vob .vro .webm .wmv .wtv .y4m".split()
)
# FFmpeg gives one tile of a phone's HEIC or AVIF picture, and at best the preview of a raw one.
UNREAD_IMAGE_SUFFIXES = frozenset(
    ".arw .avif .cr2 .cr3 .dng .heic .heif .hif .nef .orf .raf .rw2".split()
)
# Thumbnails, small copies and notes that cameras put beside each video.
_SIDE_SUFFIXES = frozenset(".aae .lrf .lrv .moi .srt .thm .xmp".split())
_SIDE_NAMES = frozenset(
    "#recycle #snapshot $recycle.bin @__thumb @eadir @recently-snapshot @recycle __macosx "
    "desktop.ini ehthumbs.db lost+found recycler thmbnl thumbs.db".split()
) | {"system volume information"}

_NOT_MEDIA = "not a video or image"
_UNREAD_IMAGE = "HEIC, AVIF or raw image to convert to JPEG"
_SIDE_FILE = "hidden or side file"
_OWN_OUTPUT = "this run's output"
_OTHER_OUTPUT = "another run's output"
_UNREADABLE = "unreadable folder"
_SPECIAL = "pipe or device"
_LINKED_AGAIN = "folder already reached by another path"

_EXAMPLES = 3


class PassedOver:
    """What scans left out, by reason. A folder counts as one. False if there is nothing."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, reason: str, name: str) -> None:
        self._counts[reason] += 1
        if self._counts[reason] <= _EXAMPLES:
            self._examples.setdefault(reason, []).append(printable(name))

    def summary(self) -> dict[str, dict[str, Any]]:
        """`{reason: {"count", "examples"}}`, for summary.json."""
        return {
            reason: {"count": count, "examples": list(self._examples[reason])}
            for reason, count in self._counts.most_common()
        }

    def line(self) -> str:
        """One line of plain text, which is empty if nothing was passed over."""
        groups = [
            f"{reason}: {count:,} ({', '.join(map(repr, self._examples[reason]))}"
            f"{', ...' * (count > _EXAMPLES)})"
            for reason, count in self._counts.most_common()
        ]
        total = f"Passed over {self._counts.total():,} in all"
        return "; ".join([total, *groups]) if groups else ""


def scan(root: Path, out: Path | None, passed_over: PassedOver) -> Iterator[tuple[str, str]]:
    """Each file's path below `root`, and its path with the links among its folders resolved."""
    real_root = Path(os.path.realpath(root))
    real_out = Path(os.path.realpath(out)) if out else None
    in_a_job = any(os.path.lexists(above / ".videoinfer") for above in real_root.parents)
    visited: set[Path] = set()
    waiting = [("", in_a_job)]
    while waiting:
        below, in_a_job = waiting.pop()
        # Links are followed, since data sets are often put together from them, but only once.
        folder = Path(os.path.realpath(root / below))
        if folder in visited:
            passed_over.add(_LINKED_AGAIN, below)
            continue
        visited.add(folder)
        if real_out and folder == real_out and not real_root.is_relative_to(real_out):
            passed_over.add(_OWN_OUTPUT, below)
            continue
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            log.warning("Passed over %s: %s", printable(str(root / below)), error.strerror)
            passed_over.add(_UNREADABLE, below or str(root))
            continue
        in_a_job = in_a_job or any(entry.name == ".videoinfer" for entry in entries)
        is_ours = real_out and folder.is_relative_to(real_out)
        output = _OWN_OUTPUT if is_ours else _OTHER_OUTPUT if in_a_job else None
        folders = []
        for entry in entries:
            is_folder = os.path.isdir(entry)
            name = below + entry.name + "/" * is_folder
            if reason := _reason_to_pass(entry, is_folder, output):
                passed_over.add(reason, name)
            elif is_folder:
                folders.append((name, in_a_job))
            else:
                yield name, entry.path
        waiting += reversed(folders)


def _reason_to_pass(entry: os.DirEntry[str], is_folder: bool, output: str | None) -> str | None:
    name = entry.name.lower()
    if (
        output
        and is_result_file(name)
        and is_folder == name.endswith((".videoinfer", CROPS_ENDING))
    ):
        return output
    if name.startswith(".") or name in _SIDE_NAMES:
        return _SIDE_FILE
    if is_folder:
        return None
    suffix = name[name.rfind(".") :]
    if suffix in _SIDE_SUFFIXES:
        return _SIDE_FILE
    if suffix not in _SUFFIXES:
        return _UNREAD_IMAGE if suffix in UNREAD_IMAGE_SUFFIXES else _NOT_MEDIA
    # A link to nothing is kept, so that the missing video is reported as a failed source.
    return None if os.path.isfile(entry) or not os.path.exists(entry) else _SPECIAL  # noqa: PTH110
