"""The names of the files in an output folder, and making, renaming and removing them."""

import glob
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from ..errors import OutputError, writing
from ..media.encode.file_writer import unfinished_path
from ..sources.names import (
    CLIPS_ENDING,
    CROPS_ENDING,
    TABLE_ENDING,
    THUMBNAIL_STEM,
    THUMBNAILS_ENDING,
    VIDEO_ENDING,
)
from ..stats import RunSummary
from ..util.cache import write_atomically

STATE_FOLDER = ".videoinfer"
Content = TypeVar("Content")
# A live source of the same name has the same folders, with a time before these.
_FILE_CROP = re.compile(r"\d+-\d+\.jpg")
_FILE_CLIP = re.compile(r"\d+(-\d+)*\.mp4")
# With the one that a crash may have left half written.
_FILE_THUMBNAIL = re.compile(rf"{THUMBNAIL_STEM}\.jpg|\.part")


class Versioned(msgspec.Struct):
    """What every stored JSON file starts with."""

    format: int


def read_versioned(path: Path, kind: type[Content], latest: int) -> Content | None:
    """A JSON file that has a `format`, or None if there is none. Raises OutputError."""
    try:
        content = path.read_bytes()
        if msgspec.json.decode(content, type=Versioned).format <= latest:
            return msgspec.json.decode(content, type=kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise OutputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise OutputError(f"{path} is damaged ({error}). Mend it or delete it.") from error
    raise OutputError(f"{path} was written by a newer videoinfer; upgrade, or choose another --out")


def table_path(jsonl_path: Path) -> Path:
    return jsonl_path.with_suffix(TABLE_ENDING)


def size_of(path: Path) -> int | None:
    """None if there is no such file."""
    with writing(path):
        return path.stat().st_size if os.path.lexists(path) else None


class OutputDir:
    """The folder that `--out` names.

    Attributes:
        on_finished: Is told, on any thread, of each JSON Lines file that will get no more lines.
        file_sources: The names in its ledger, whose results are never a live source's.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary_path = path / "summary.json"
        self.on_finished: Callable[[Path], None] | None = None
        self.file_sources: Collection[str] = ()

    def finished_path(self, source_name: str) -> Path:
        return self.path / f"{source_name}.jsonl"

    def unfinished_path(self, source_name: str) -> Path:
        return self.path / f"{source_name}.jsonl.part"

    def video_path(self, source_name: str) -> Path:
        return self.path / f"{source_name}{VIDEO_ENDING}"

    def unfinished_video_path(self, source_name: str) -> Path:
        return unfinished_path(self.video_path(source_name))

    def recordings(self, camera: str | None = None) -> list[Path]:
        """The results of that live source, or of all, oldest first."""
        names = "**/*" if camera is None else glob.escape(camera)
        return sorted(filter(os.path.isfile, self.path.glob(f"{names}.????????T??????Z.jsonl")))

    def has_results(self, source_name: str) -> bool:
        paths = self.finished_path(source_name), self.unfinished_path(source_name)
        return any(map(os.path.lexists, paths))

    def has_thumbnails(self, source_name: str) -> bool:
        """Of a file."""
        with suppress(OSError), os.scandir(self.path / (source_name + THUMBNAILS_ENDING)) as files:
            return any(_FILE_THUMBNAIL.fullmatch(file.name) for file in files)
        return False

    def make_durable(self, source_name: str, *, with_video: bool) -> None:
        video = [self.unfinished_video_path(source_name)] if with_video else []
        for path in (self.unfinished_path(source_name), *video):
            with writing(path), path.open("r+b", buffering=0) as file:
                os.fsync(file.fileno())

    def mark_unfinished(self, source_name: str) -> None:
        finished = self.finished_path(source_name)
        self.remove(table_path(finished))
        with writing(finished), suppress(FileNotFoundError):
            finished.replace(self.unfinished_path(source_name))

    def mark_finished(self, source_name: str) -> None:
        self.remove(self.unfinished_video_path(source_name))
        with writing(self.finished_path(source_name)):
            self.unfinished_path(source_name).replace(self.finished_path(source_name))
        self.announce(self.finished_path(source_name))

    def announce(self, finished: Path) -> None:
        if self.on_finished:
            self.on_finished(finished)

    def announce_recordings(self, camera: str | None = None) -> None:
        """A crash, or a stop in haste, leaves the last files of a run without their tables."""
        for path in self.recordings(camera) if self.on_finished else ():
            self.announce(path)

    def remove(self, path: Path) -> None:
        with writing(path):
            path.unlink(missing_ok=True)

    def remove_results(self, source_name: str) -> None:
        """All that a job can have made of a file, but for its part of the index."""
        finished, video = self.finished_path(source_name), self.video_path(source_name)
        unfinished = self.unfinished_path(source_name), unfinished_path(video)
        for path in (finished, video, *unfinished, table_path(finished)):
            self.remove(path)
        self._clear(source_name + CROPS_ENDING, _FILE_CROP)
        self._clear(source_name + CLIPS_ENDING, _FILE_CLIP)

    def remove_thumbnails(self, source_name: str, keep: Collection[str] = ()) -> None:
        """Those of a file. `keep` has paths below the folder."""
        self._clear(source_name + THUMBNAILS_ENDING, _FILE_THUMBNAIL, keep)

    def _clear(self, below: str, pattern: re.Pattern[str], keep: Collection[str] = ()) -> None:
        folder = self.path / below
        for path in list(folder.glob("*")):
            if pattern.fullmatch(path.name) and f"{below}/{path.name}" not in keep:
                self.remove(path)
        with suppress(OSError):
            folder.rmdir()

    def write_summary(self, summary: RunSummary) -> None:
        content = msgspec.json.format(msgspec.json.encode(summary.to_dict())) + b"\n"
        with writing(self.summary_path):
            self.path.mkdir(parents=True, exist_ok=True)
            write_atomically(self.summary_path, content)
