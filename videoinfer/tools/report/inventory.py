"""Finds what an output folder holds, taking no lock and changing nothing in it."""

import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from ...errors import SettingsError
from ...jobs.checkpoint_store import CheckpointStore, SourceEntry
from ...sinks.output_dir import Versioned
from ...sinks.stored import as_record
from ...sources.discovery import Omissions
from ...sources.names import CROPS_ENDING, VIDEO_ENDING, name_key
from ...stats import SUMMARY_FORMAT, RunSummary, SourceStats

# Only damage or another program makes a longer one, which is then passed over in pieces.
_MAX_LINE_BYTES = 128 << 20
_SUMMARIES = "summary.json", "serve-summary.json"
_UTC_STAMP = re.compile(r"\.\d{8}T\d{6}Z$")


class LenientStats(SourceStats, kw_only=True):
    """A source's statistics from a file, whose status and totals may be anything."""

    status: str  # type: ignore[assignment]
    lines: dict[str, Any] = msgspec.field(default_factory=dict)
    zones: dict[str, Any] = msgspec.field(default_factory=dict)


class LenientSummary(RunSummary, kw_only=True):
    """A run's summary from a file."""

    sources: dict[str, LenientStats]  # type: ignore[assignment]


@dataclass(slots=True, eq=False)
class FolderSource:
    """What a folder has of one source. A file and a live source of one name are two of these.

    Attributes:
        files: Its results, oldest first, by their finished names.
        videos: Its annotated ones, likewise.
        stats: From a summary, or else from the checkpoint store.
        entry: From the checkpoint store, with only the fields that tell which file it is.
    """

    name: str
    is_live: bool
    files: list[Path] = field(default_factory=list)
    videos: list[Path] = field(default_factory=list)
    stats: LenientStats | None = None
    entry: SourceEntry | None = None
    has_part: bool = False

    @property
    def has_videos(self) -> bool:
        """Whether annotated ones were written or published."""
        return bool(self.videos or (self.stats and self.stats.videos))

    @property
    def is_known_unpixelated(self) -> bool:
        """Only the stats of a finished file tell of all its videos."""
        if self.is_live or not (self.stats and self.stats.finished):
            return False
        return all(video.pixelated is False for video in self.stats.videos)

    @property
    def status(self) -> str:
        if self.stats:
            return self.stats.status
        if self.has_part:
            return "unfinished"
        return "unknown" if self.files else "waiting"


def open_results(path: Path) -> BinaryIO:
    """By its finished name. A job may give it that name at any moment."""
    for candidate in (path, path.with_name(f"{path.name}.part")):
        with suppress(FileNotFoundError):
            return candidate.open("rb")
    return path.open("rb")


def lines_of(file: BinaryIO) -> Iterator[bytes]:
    """Those that it has now, though a job may go on writing."""
    left = os.fstat(file.fileno()).st_size
    while left > 0 and (line := file.readline(_MAX_LINE_BYTES)):
        left -= len(line)
        if not line.isspace():
            yield line


class Inventory:
    """The sources, files and summaries of an output folder.

    Attributes:
        size: The bytes of all the results.
    """

    def __init__(self, folder: Path) -> None:
        if not os.path.isdir(folder):
            raise SettingsError(f"{folder} is not a folder. Give the --out of a job or server.")
        self.folder = folder
        self.omissions = Omissions()
        self.size = 0
        self._sources: dict[tuple[str, bool], FolderSource] = {}
        self.summaries = list(filter(None, map(self._read_summary, _SUMMARIES)))
        for summary in self.summaries:
            for name, stats in summary.sources.items():
                self._source(name, is_live=stats.url is not None).stats = stats
        self._read_checkpoints()
        self._find_files()
        if not self._sources:
            raise SettingsError(f"{folder} has no results. Give the --out of a job or server.")
        self.sources = [self._sources[key] for key in sorted(self._sources)]

    def _source(self, name: str, *, is_live: bool) -> FolderSource:
        return self._sources.setdefault((name_key(name), is_live), FolderSource(name, is_live))

    def _read_summary(self, name: str) -> LenientSummary | None:
        path = self.folder / name
        if not os.path.isfile(path):
            return None
        try:
            content = path.read_text("utf-8-sig")
            if msgspec.json.decode(content, type=Versioned).format <= SUMMARY_FORMAT:
                return msgspec.json.decode(content, type=LenientSummary)
        except (OSError, ValueError) as error:
            self.omissions.add("Summaries that cannot be read", f"{name}: {error}")
            return None
        raise SettingsError(f"{path} was written by a newer videoinfer; upgrade to report on it")

    def _read_checkpoints(self) -> None:
        path = CheckpointStore.path_in(self.folder)
        if not os.path.isfile(path):
            return
        try:
            for name, entry in _entries_of_copy(path).items():
                source = self._source(name, is_live=False)
                source.entry = SourceEntry(
                    name, entry.path, "", stamp=entry.stamp, track=entry.track
                )
                stats = msgspec.to_builtins(entry.report) or {}
                if not source.stats and (entry.finished or stats.get("status") == "failed"):
                    source.stats = msgspec.convert(stats, LenientStats)
        except (OSError, ValueError):
            self.omissions.add("Ledgers that cannot be read, for paths and statuses", path.name)

    def _find_files(self) -> None:
        def unreadable(error: OSError) -> None:
            self.omissions.add("Folders that cannot be read", str(error.filename))

        videos = defaultdict[str, list[Path]](list)
        for parent, folders, names in os.walk(self.folder, onerror=unreadable):
            folders[:] = [f for f in folders if f[0] != "." and not f.endswith(CROPS_ENDING)]
            present, below = set(names), Path(parent).relative_to(self.folder)
            for name in sorted({name.removesuffix(".part") for name in names if name[0] != "."}):
                path, relative = Path(parent, name), (below / name).as_posix()
                if name.endswith(".jsonl"):
                    self._add_results(path, relative, is_part=name not in present)
                elif name.endswith(VIDEO_ENDING):
                    stem = relative.removesuffix(VIDEO_ENDING)
                    videos[name_key(stem)].append(path)
                    if _UTC_STAMP.search(stem):
                        videos[name_key(_UTC_STAMP.sub("/", stem))].append(path)
        for (key, is_live), source in self._sources.items():
            source.videos = videos.get(f"{key}/" if is_live else key, [])

    def _add_results(self, path: Path, relative: str, *, is_part: bool) -> None:
        try:
            # Opening a pipe would wait for ever.
            if any(p.is_fifo() for p in (path, path.with_name(f"{path.name}.part"))):
                return
            with open_results(path) as file:
                size, first = os.fstat(file.fileno()).st_size, next(lines_of(file), None)
        except OSError:
            self.omissions.add("Files that cannot be read", relative)
            return
        if first is None:
            return
        if not (record := as_record(first)):
            self.omissions.add("Files that do not start with a record", relative)
            return
        stem, is_live = relative.removesuffix(".jsonl"), record.wall_time is not None
        if name_key(_UTC_STAMP.sub("", stem) if is_live else stem) != name_key(record.source):
            self.omissions.add("Copies, and other files not named after their source", relative)
            return
        source = self._source(record.source, is_live=is_live)
        source.files.append(path)
        source.has_part |= is_part
        self.size += size


def _entries_of_copy(path: Path) -> dict[str, SourceEntry]:
    """A running job has locked the store, and a lock of ours would keep a new one out."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = CheckpointStore.path_in(Path(scratch))
        copy.parent.mkdir()
        shutil.copyfile(path, copy)
        with suppress(FileNotFoundError):
            shutil.copyfile(f"{path}-wal", f"{copy}-wal")
        with closing(CheckpointStore(Path(scratch))) as store:
            return store.entries()
