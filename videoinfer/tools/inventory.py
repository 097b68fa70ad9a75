"""Finds and reads what an output folder holds, taking no lock and changing nothing in it."""

import logging
import os
import re
import shutil
import tempfile
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import tzinfo
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from ..errors import OutputError, SettingsError, writing
from ..jobs.checkpoint_store import CheckpointStore, SourceEntry
from ..sinks.history import CountPeriod, history_files, read_history
from ..sinks.output_dir import STATE_FOLDER, OutputDir, Versioned
from ..sinks.stored import StoredFrame, as_record
from ..sinks.timezone import read_timezone
from ..sources.discovery import Omissions
from ..sources.names import CROPS_ENDING, VIDEO_ENDING, is_result_file, name_key, quoted
from ..stats import SUMMARY_FORMAT, RunSummary, SourceStats
from ..util.options import unknown
from ..util.timezones import DEFAULT_TIMEZONE, zone_named

log = logging.getLogger(__name__)

Record = TypeVar("Record", bound=StoredFrame)

# Only damage or another program makes a longer one, which is then passed over in pieces.
_MAX_LINE_BYTES = 128 << 20
_BLOCK_BYTES, _TAIL_BYTES = 1 << 16, 1 << 14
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
        starts: The `seconds` of the first record of each.
        videos: Its annotated ones, oldest first.
        stats: From a summary, or else from the checkpoint store or a camera's history.
        entry: From the checkpoint store, without its checkpoints and statistics.
        was_unpixelated: Its last checkpoint says that its graph covers nothing.
        first_file: Of a joined source, the name in its folder of the file that it starts with.
        periods: When a camera had which lines and zones.
    """

    name: str
    is_live: bool
    files: list[Path] = field(default_factory=list)
    starts: list[float] = field(default_factory=list)
    videos: list[Path] = field(default_factory=list)
    stats: LenientStats | None = None
    entry: SourceEntry | None = None
    first_file: str | None = None
    periods: tuple[CountPeriod, ...] = ()
    has_part: bool = False
    has_clock: bool = False
    was_unpixelated: bool = False

    @property
    def has_videos(self) -> bool:
        """Whether annotated ones were written or published."""
        return bool(self.videos or (self.stats and self.stats.videos))

    @property
    def is_known_unpixelated(self) -> bool:
        """Whether its graph is sure to cover nothing, so that its input may be shown."""
        if self.is_live or not (stats := self.stats):
            return False
        # Only the stats of a finished file are sure to list all its videos. Release 0.1.0 noted
        # pixelation neither there nor in a checkpoint, so any video of its may have some.
        lists_videos = bool(stats.videos) or not self.videos
        is_known = stats.finished or (self.was_unpixelated and lists_videos)
        return is_known and all(video.pixelated is False for video in stats.videos)

    @property
    def status(self) -> str:
        if self.stats:
            return self.stats.status
        if self.has_part:
            return "unfinished"
        return "unknown" if self.files else "waiting"

    @property
    def lacks_oldest(self) -> bool:
        """It is a camera whose first results have been deleted."""
        return bool(self.periods and self.starts) and self.periods[0].start < self.starts[0] - 1

    def has_watched(self, seconds: float) -> bool:
        """Whether its records of that time have `watched`, which came with these two fields."""
        if self.is_live:
            return bool(self.periods) and self.periods[0].start <= seconds
        return bool(self.stats and self.stats.geometry)

    def was_counting(self, kind: str, name: str, start: float, end: float) -> bool:
        """False if its history says that it had no such line or zone between these times."""
        first, after = (
            bisect_right(self.periods, t, key=attrgetter("start")) for t in (start, end)
        )
        during = self.periods[max(0, first - 1) : max(1, after)]
        return not during or any(name in getattr(period, f"{kind}s") for period in during)

    def last_seconds(self) -> float:
        """Of its last record, if it has `files`. Only the end of the last one is read."""
        with suppress(OSError), _open_results(self.files[-1]) as file:
            size, tail = os.fstat(file.fileno()).st_size, _TAIL_BYTES
            while tail < min(4 * size + _TAIL_BYTES, _MAX_LINE_BYTES):
                file.seek(max(0, size - tail))
                for record in filter(None, map(as_record, file.read(tail).splitlines()[::-1])):
                    return record.seconds
                tail *= 4
        return self.starts[-1]


class Block(NamedTuple):
    """Some lines of a file of results."""

    path: Path
    lines: bytes


def _open_results(path: Path) -> BinaryIO:
    """By its finished name. A job may give it that name at any moment."""
    for candidate in (path, path.with_name(f"{path.name}.part")):
        with suppress(FileNotFoundError):
            return candidate.open("rb")
    return path.open("rb")


def _blocks_of(file: BinaryIO) -> Iterator[bytes]:
    """The lines that it has now, though a job may go on writing, many at a time."""
    left = os.fstat(file.fileno()).st_size
    while left > 0 and (block := file.read(min(left, _BLOCK_BYTES))):
        block += b"" if block.endswith(b"\n") else file.readline(_MAX_LINE_BYTES)
        left -= len(block)
        yield block


class Inventory:
    """The sources, files and summaries of an output folder.

    Attributes:
        size: The bytes of all the results, and `bytes_read` how many have been read.
        zone: The time zone of the latest run that was given one.
    """

    def __init__(self, folder: Path, *, may_be_empty: bool = False) -> None:
        if not os.path.isdir(folder):
            raise SettingsError(f"{folder} is not a folder. Give the --out of a job or server.")
        self.folder = folder
        self.omissions = Omissions()
        self.size = self.bytes_read = self._records_read = 0
        self._sources: dict[tuple[str, bool], FolderSource] = {}
        self.summaries = list(filter(None, map(self._read_summary, _SUMMARIES)))
        for summary in self.summaries:
            for name, stats in summary.sources.items():
                self._source(name, is_live=stats.url is not None).stats = stats
        self.zone = self._read_zone()
        self._read_checkpoints()
        self._read_histories()
        self._find_files()
        if not (self._sources or may_be_empty):
            raise SettingsError(f"{folder} has no results. Give the --out of a job or server.")
        self.sources = [self._sources[key] for key in sorted(self._sources)]

    def find(self, name: str, *, is_live: bool) -> FolderSource | None:
        return self._sources.get((name_key(name), is_live))

    def named(self, names: Collection[str]) -> list[FolderSource]:
        """The sources of these names, or without any, all. Raises SettingsError."""
        known, wanted = {name_key(own.name): own.name for own in self.sources}, set()
        for name in names:
            if name_key(name) not in known:
                raise SettingsError(unknown("source", name, known.values()))
            wanted.add(name_key(name))
        return [own for own in self.sources if not names or name_key(own.name) in wanted]

    def records(self, source: FolderSource, kind: type[Record]) -> Iterator[Record]:
        """In order. What cannot be read goes into the `omissions`."""
        decoder = msgspec.json.Decoder(kind)
        for path, block in self.blocks(source):
            yield from self.decoded(decoder, block, path)

    def blocks(self, source: FolderSource) -> Iterator[Block]:
        """All of its results, in order."""
        if source.stats and source.stats.processed and not source.files:
            self.omissions.add("Sources whose results are no longer in the folder", source.name)
        if source.lacks_oldest:
            self.omissions.add("Cameras whose oldest results have been deleted", source.name)
        for path in source.files:
            try:
                with _open_results(path) as file:
                    for block in _blocks_of(file):
                        self.bytes_read += len(block)
                        self._records_read += block.count(b"\n")
                        yield Block(path, block)
            except OSError:
                self.omissions.add("Files that cannot be read", path.name)

    def log_omissions(self) -> None:
        for reason, own in self.omissions.summary().items():
            examples = ", ".join(map(quoted, dict.fromkeys(own["examples"])))
            log.warning("%s: %s, such as %s", reason, f"{own['count']:,}", examples)

    def decoded(
        self, decoder: "msgspec.json.Decoder[Record]", block: bytes, path: Path
    ) -> list[Record]:
        with suppress(ValueError, RecursionError):
            return decoder.decode_lines(block)
        records = []
        for line in filter(bytes.strip, block.split(b"\n")):
            try:
                records.append(decoder.decode(line))
            except (ValueError, RecursionError):
                self.omissions.add("Lines that are unfinished or damaged", path.name)
        return records

    def progress(self) -> tuple[float, int]:
        """The share that has been read, and how many records that is. Safe from any thread."""
        return min(1, self.bytes_read / max(1, self.size)), self._records_read

    def _source(self, name: str, *, is_live: bool) -> FolderSource:
        new = FolderSource(name, is_live, has_clock=is_live)
        return self._sources.setdefault((name_key(name), is_live), new)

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
        raise SettingsError(f"{path} was written by a newer videoinfer; upgrade to read it")

    def _read_zone(self) -> tzinfo:
        # Results may have been copied without the hidden folder, in which the zone is stored.
        names = [read_timezone(self.folder), *(summary.timezone for summary in self.summaries)]
        return zone_named(next((n for n in names if n not in (None, DEFAULT_TIMEZONE)), None))

    def _read_checkpoints(self) -> None:
        path = CheckpointStore.path_in(self.folder)
        if not os.path.isfile(path):
            return
        try:
            for name, entry in _entries_of_copy(path).items():
                source = self._source(name, is_live=False)
                source.entry = replace(entry, checkpoint=None, resume_point=None, report=None)
                source.was_unpixelated = bool(
                    entry.checkpoint and entry.checkpoint.pixelation is None
                )
                stats = msgspec.to_builtins(entry.report) or {}
                if stats and not source.stats:
                    if not entry.finished and stats["status"] != "failed":
                        stats |= {"status": "unfinished", "message": None}
                    source.stats = msgspec.convert(stats, LenientStats)
        except (OSError, ValueError):
            self.omissions.add("Ledgers that cannot be read, for paths and statuses", path.name)

    def _read_histories(self) -> None:
        folder = OutputDir(self.folder)
        for path in history_files(folder):
            try:
                stored = read_history(folder, path)
            except OutputError as error:
                self.omissions.add("Cameras' states that cannot be read", str(error))
                continue
            if stored:
                name, history, has_ended = stored
                source = self._source(name, is_live=True)
                source.periods = history.periods
                # A summary is older than a run that has not ended.
                if not (source.stats and has_ended):
                    stats = msgspec.to_builtins(history.final_stats())
                    if stats["message"] and not stats["processed"]:
                        stats["status"] = "failed"
                    elif not has_ended and history.report.state != "reconnecting":
                        stats["status"] = "unknown"
                    source.stats = msgspec.convert(stats, LenientStats)

    def _find_files(self) -> None:
        def unreadable(error: OSError) -> None:
            self.omissions.add("Folders that cannot be read", str(error.filename))

        videos = defaultdict[str, list[Path]](list)
        for parent, folders, names in os.walk(self.folder, onerror=unreadable):
            folders[:] = [f for f in folders if f[0] != "." and not f.endswith(CROPS_ENDING)]
            # There may be a million thumbnails, and a source's name may have their folder's ending.
            names = [name for name in names if not name.endswith(".jpg")]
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
            with _open_results(path) as file:
                lines = iter(lambda: file.readline(_MAX_LINE_BYTES), b"")
                size, first = (
                    os.fstat(file.fileno()).st_size,
                    next(filter(bytes.strip, lines), None),
                )
        except OSError:
            self.omissions.add("Files that cannot be read", relative)
            return
        if first is None:
            return
        if not (record := as_record(first)):
            self.omissions.add("Files that do not start with a record", relative)
            return
        stem, has_clock = relative.removesuffix(".jsonl"), record.wall_time is not None
        is_live = has_clock and name_key(stem) != name_key(record.source)
        if name_key(_UTC_STAMP.sub("", stem) if is_live else stem) != name_key(record.source):
            self.omissions.add("Copies, and other files not named after their source", relative)
            return
        source = self._source(record.source, is_live=is_live)
        source.files.append(path)
        source.starts.append(record.seconds)
        source.has_part |= is_part
        source.has_clock, source.first_file = has_clock, record.file
        self.size += size


def prepare_out(out: Path, *suffixes: str) -> None:
    """Make the folder for a table or a page. Raises OutputError if it would replace a result."""
    real = Path(os.path.realpath(out))
    is_summary = real.name.lower() in _SUMMARIES
    is_result = is_result_file(real.name) and real.name.lower() != "report.html"
    if is_summary or is_result or STATE_FOLDER in real.parts:
        raise OutputError(f"cannot write {out}: that is a name for results. Choose another --out.")
    with writing(out):
        if out.exists() and not out.is_file():
            raise OutputError(f"cannot write {out}: --out takes the name of a file")
        if out.exists() and out.stat().st_size and real.suffix.lower() not in suffixes:
            raise OutputError(f"cannot write {out}: it exists, and is no {suffixes[0]} file")
        out.parent.mkdir(parents=True, exist_ok=True)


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
