"""From the files, folders and URLs that the user gave to a list of named sources."""

import logging
import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import msgspec

from ..errors import SettingsError, SourceError
from ..util.local_cameras import is_local_camera
from ..util.urls import url_name
from .names import (
    CROPS_ENDING,
    Names,
    check_name,
    is_clip,
    is_result_file,
    is_thumbnail,
    printable,
    quoted,
)
from .source_list import SourceRow
from .spec import FurtherTrack, Location, Pace, Params, SourceSpec, locate_source

log = logging.getLogger(__name__)

MAX_PARAMS_BYTES = 2**16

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

_MAX_EXAMPLES = 3


class Omissions:
    """What was left out: for each reason, how many, and the first few. False if nothing was."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = {}

    def __bool__(self) -> bool:
        return bool(self.counts)

    def add(self, reason: str, name: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= _MAX_EXAMPLES:
            self.examples.setdefault(reason, []).append(name)

    def summary(self) -> dict[str, dict[str, Any]]:
        """`{reason: {"count", "examples"}}`, for summary.json."""
        return {
            reason: {"count": count, "examples": list(map(printable, self.examples[reason]))}
            for reason, count in self.counts.most_common()
        }

    def line(self) -> str:
        """One line of plain text, which is empty if nothing was passed over."""
        groups = [
            f"{reason}: {group['count']:,} ({', '.join(map(repr, group['examples']))}"
            f"{', ...' * (group['count'] > _MAX_EXAMPLES)})"
            for reason, group in self.summary().items()
        ]
        total = f"Passed over {self.counts.total():,} in all"
        return "; ".join([total, *groups]) if groups else ""


@dataclass(frozen=True, slots=True)
class DiscoveredSources:
    """The sources that `find_sources` found, and what it left out, where a folder counts once.

    Attributes:
        named_files: The names of the files that were each given by themselves, with a name.
    """

    sources: list[SourceSpec]
    passed_over: Omissions
    named_files: Container[str | None] = ()


def is_still(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def find_sources(
    given: Iterable[Location | int | SourceRow],
    *,
    out: Path | None = None,
    pace: Pace | None = None,
) -> DiscoveredSources:
    """Each file and URL given and each video or image below each folder given, in that order.

    A source is listed once, or once for each name that it was given. A file that is missing is
    listed all the same, so that it fails alone when it is opened.

    Args:
        out: The job's output folder, which scans leave out.
        pace: For the files.
    """
    entries = [_checked(item) for item in given]
    is_folder = [isinstance(e.location, Path) and os.path.isdir(e.location) for e in entries]
    names, passed_over = Names(), Omissions()
    params_by_place: dict[str, Params] = {}
    found: list[list[SourceSpec]] = [[] for _ in entries]

    def precedence(index: int) -> tuple[bool, bool]:
        entry = entries[index]
        return (False, is_folder[index]) if entry.name else (True, not entry.params)

    # The entries that say most go first, so that they keep their names and params.
    for index in sorted(range(len(entries)), key=precedence):
        entry = entries[index]
        members = (
            _in_folder(entry, out, passed_over) if is_folder[index] else [_alone(entry, names)]
        )
        for name, location, place in members:
            if entry.name or place not in params_by_place:
                params_by_place.setdefault(place, entry.params)
                name, own_pace = names.claim(name), pace if isinstance(location, Path) else None
                source = SourceSpec(name, location, entry.params, bool(entry.name), own_pace)
                found[index].append(source)
            elif entry.params and entry.params != params_by_place[place]:
                raise SettingsError(
                    f"{name} is listed twice with different params: give each row a name"
                )
    sources = [source for group in found for source in group]
    if not any(isinstance(s.location, str) or os.path.lexists(s.location) for s in sources):
        places = [printable(str(entry.location)) for entry in entries[:5]]
        where = ", ".join(places + ["..."] * (len(entries) > 5)) or "an empty list of sources"
        raise SourceError(f"found no video or image at {where}. {passed_over.line()}".rstrip(". "))
    named = {entry.name for entry, folder in zip(entries, is_folder, strict=True) if not folder}
    return DiscoveredSources(sources, passed_over, named)


def given_sources(
    location: Location | int, *, name: str | None, params: Params | None, pace: Pace | None
) -> list[SourceSpec]:
    """For one call that adds a file, folder or URL. A file that is missing fails when opened."""
    if pace not in (None, *get_args(Pace)):
        raise SettingsError(f"pace is 'once' or 'loop', not {pace!r}")
    entry = _checked(SourceRow(locate_source(location), name, {}))
    checked = checked_params(params or {})
    if isinstance(entry.location, Path) and os.path.isdir(entry.location):
        return [replace(one, params=checked) for one in find_sources([entry], pace=pace).sources]
    wanted, place, _ = _alone(entry, Names())
    own_pace = pace if isinstance(place, Path) else None
    return [SourceSpec(wanted, place, checked, bool(name), own_pace)]


def array_source(name: str | None, params: Params | None) -> SourceSpec:
    """For one call that adds frames from Python."""
    wanted = "frames" if name is None else check_name(name)
    return SourceSpec(wanted, Path(), checked_params(params or {}), bool(name), is_arrays=True)


def claim_names(sources: Sequence[SourceSpec], names: Names) -> list[SourceSpec]:
    """With names that are distinct from those in use. One that the user chose must be free."""
    for source in sources:
        if source.named and source.name in names:
            raise SettingsError(f"there is already a source named {quoted(source.name)}")
    return [replace(source, name=names.claim(source.name)) for source in sources]


def track_sources(source: SourceSpec, numbers: Iterable[int]) -> list[SourceSpec]:
    """For the further tracks that reading it has found. Their names have yet to be claimed."""
    name, like = source.name, replace(source, named=False, neighbours=())
    return [
        replace(like, name=f"{name}.track{number}", track=FurtherTrack(name, number))
        for number in numbers
    ]


def checked_params(params: Params) -> Params:
    try:
        checked = msgspec.convert(params, dict[str, str | int | float | bool])
        size = len(msgspec.msgpack.encode(checked))
    except (ValueError, OverflowError) as error:
        raise SettingsError(f"params are text, numbers and booleans by name: {error}") from None
    if size > MAX_PARAMS_BYTES:
        raise SettingsError(f"a source's params may take at most {MAX_PARAMS_BYTES // 1024} KiB")
    return checked


def _checked(item: Location | int | SourceRow) -> SourceRow:
    if not isinstance(item, SourceRow):
        return SourceRow(locate_source(item))
    if item.name is not None:
        check_name(item.name)
    return replace(item, location=locate_source(item.location))


# The name that a source would like, its location, and what is equal for any spelling of that.
_Member = tuple[str, Path | str, str]


def _alone(entry: SourceRow, names: Names) -> _Member:
    if entry.name and entry.name in names:
        raise SettingsError(f"two sources are called {quoted(entry.name)}")
    path = entry.location
    if isinstance(path, str):
        own = Path(path.partition("#")[0]).name if is_local_camera(path) else url_name(path)
        return entry.name or own, path, path
    # A link to a file is a source of its own, since it has a name of its own.
    place = Path(os.path.realpath(path.parent), path.name)
    return entry.name or printable(path.name), path, str(place)


def _in_folder(entry: SourceRow, out: Path | None, passed_over: Omissions) -> Iterator[_Member]:
    folder, prefix = Path(entry.location), f"{entry.name}/" if entry.name else ""
    for below, place in _scan(folder, out, passed_over):
        yield prefix + printable(below), folder / below, place


def _scan(root: Path, out: Path | None, passed_over: Omissions) -> Iterator[tuple[str, str]]:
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


def is_video_or_folder(entry: os.DirEntry[str]) -> bool:
    """Whether a scan would take it, stills aside."""
    return not (is_still(Path(entry)) or _reason_to_pass(entry, os.path.isdir(entry), None))


def _reason_to_pass(entry: os.DirEntry[str], is_folder: bool, output: str | None) -> str | None:
    name = entry.name.lower()
    names_a_folder = name.endswith((".videoinfer", CROPS_ENDING))
    if output and (is_clip(entry.path) or (is_result_file(name) and is_folder == names_a_folder)):
        return output
    # Their names tell them even where `.videoinfer` was not copied along.
    if is_thumbnail(entry.path):
        return output or _OTHER_OUTPUT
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
