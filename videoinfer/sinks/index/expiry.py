"""Deletes live sources' oldest entries from the index, for `Retention`.

Note [An entry's age]: a camera writes a thumbnail again whenever it stores its entry, which it does
now and then while the track is in view. So a thumbnail is no older than its entry's `wall_end`.
Thumbnails are swept and deleted like other files, which finds those without an entry too, and the
entries that are as old follow at once. `--keep` also goes by `wall_end` itself, since thumbnails
may have been deleted, or been given new times by copying.
"""

import math
import time

from ...errors import OutputError
from ..deletion import Candidate, FileDeleter
from ..live_files import LiveFiles, bytes_on_disk, parse_path
from .search_page import remove_page
from .store import IndexStore

_CHUNK = 512
# Each deletion is a commit, which the cameras' own must wait for.
_CHECKS_IN_KEEP, _MAX_PAUSE_SECONDS = 20, 10.0
# A thumbnail that is newer than this may belong to an entry that is still to be committed.
_FRESH_SECONDS = 3.0


class IndexExpiry:
    """Keeps the index in step with the thumbnails and with `--keep`. For one thread.

    Attributes:
        failure: Why the last attempt failed, if it did.
    """

    def __init__(self, files: LiveFiles, deleter: FileDeleter, keep_seconds: float) -> None:
        self.failure: str | None = None
        self._files, self._deleter, self._keep_seconds = files, deleter, keep_seconds
        self._store = IndexStore(files.folder.path)
        self._due = 0.0
        self._deleted_until = -math.inf

    def entry_bytes(self) -> int:
        """What each thumbnail's entry adds to it."""
        try:
            return self._store.entry_bytes()
        except OutputError:
            return 0

    def follow(self, thumbnail: Candidate) -> None:
        """That one has been deleted."""
        self._deleted_until = max(self._deleted_until, thumbnail.end)
        if not self.failure:
            self._due = 0.0

    def advance(self) -> bool:
        """Delete some of those that are due. True if there is more to do at once."""
        if time.monotonic() < self._due:
            return False
        if (before := max(self._deleted_until, time.time() - self._keep_seconds)) == -math.inf:
            return False
        thumbnails = []
        try:
            thumbnails = self._store.expire(before, _CHUNK)
            remove_page(self._files.folder.path, before)
            self.failure = None
        except OutputError as error:
            self.failure = f"Old entries of the index cannot be deleted: {error}"
        for path in thumbnails:
            self._delete(path)
        if len(thumbnails) == _CHUNK:
            return True
        pause = min(self._keep_seconds / _CHECKS_IN_KEEP, _MAX_PAUSE_SECONDS)
        self._due = time.monotonic() + pause
        return False

    def _delete(self, path: str) -> None:
        file = parse_path(path, ["thumbnails"])
        status = file and self._files.status(path)
        if file and status and abs(time.time() - (modified := status.st_mtime)) > _FRESH_SECONDS:
            self._deleter.delete(Candidate(modified, file, bytes_on_disk(status), modified))

    def close(self) -> None:
        self._store.close(wait=False)
