"""Deletes one of a live source's files, unless it is in use or turns out to be another's."""

import os
import time
from contextlib import ExitStack, nullcontext
from typing import NamedTuple

from ..sources.names import is_thumbnail
from ..util.open_files import is_being_written
from .history import keeping_totals
from .live_files import CROP_ENDING, RECORDS_ENDING, LiveFile, LiveFiles

# A file is locked only just after it is made, and crops and tables not at all.
_FRESH_SECONDS, _FRESH_TABLE_SECONDS = 1.0, 600.0


class Candidate(NamedTuple):
    """A file that may be deleted. `end` is the time of the last that it holds."""

    end: float
    file: LiveFile
    size: int
    modified: float


class FileDeleter:
    """Deletes files through no link. For one thread, which calls `release` before it pauses.

    Attributes:
        failure: Why a file could not be deleted, for as long as that file is there.
    """

    def __init__(self, files: LiveFiles) -> None:
        self.deleted_bytes = 0
        self.failure: str | None = None
        self._files, self._folder = files, files.folder
        self._failed_path = ""
        # The folder of the last file stays open: each system call means a wait for the GIL.
        self._closer = ExitStack()
        self._parent: tuple[str, int] | None = None

    def delete(self, candidate: Candidate) -> bool:
        """Whether it no longer counts as a live source's output."""
        file = candidate.file
        try:
            if self._is_foreign(file):
                return True
            below, _, name = file.path.rpartition("/")
            parent = self._directory(below)
            if self._is_in_use(candidate, name, parent):
                return False
            keeping = keeping_totals(self._folder, file.camera, file.path)
            with keeping if file.ending == RECORDS_ENDING else nullcontext():
                os.unlink(name, dir_fd=parent)
        except FileNotFoundError:
            return True
        except OSError as error:
            if not self.failure:
                self._failed_path, cause = file.path, error.strerror or error
                self.failure = f"Old output cannot be deleted, such as {file.path}: {cause}"
            return False
        self.deleted_bytes += candidate.size
        return True

    def release(self) -> None:
        self._close_directory()
        if self.failure and not os.path.lexists(self._folder.path / self._failed_path):
            self.failure = None

    def _directory(self, path: str) -> int:
        if not self._parent or self._parent[0] != path:
            self._close_directory()
            self._parent = path, self._closer.enter_context(self._files.directory(path))
        return self._parent[1]

    def _close_directory(self) -> None:
        self._parent = None
        self._closer.close()

    def _is_foreign(self, file: LiveFile) -> bool:
        """Whether the records of its name are another source's, as when the ledger was lost."""
        if file.ending == CROP_ENDING:
            return False
        stem = file.path.removesuffix(file.ending)
        if os.path.lexists(self._folder.unfinished_path(stem)):
            return True
        return self._files.source_of(stem + RECORDS_ENDING) not in (None, file.camera)

    def _is_in_use(self, candidate: Candidate, name: str, parent: int) -> bool:
        fresh_seconds = _FRESH_TABLE_SECONDS if name.endswith(".part") else _FRESH_SECONDS
        if abs(time.time() - candidate.modified) < fresh_seconds:
            return True
        # Pictures are written at once: a crop never again, and a thumbnail while its track lasts.
        path, is_picture = candidate.file.path, candidate.file.ending == CROP_ENDING
        if is_picture and not is_thumbnail(path):
            return False
        if os.stat(name, dir_fd=parent, follow_symlinks=False).st_mtime != candidate.modified:
            return True
        return not is_picture and is_being_written(self._folder.path / path)
