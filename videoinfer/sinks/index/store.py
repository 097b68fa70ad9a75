"""The search index of an output folder."""

import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ...errors import OutputError, SettingsError
from ...util.threads import start_thread
from ..output_dir import STATE_FOLDER
from .database import CHUNK_ROWS, IndexDatabase, Match, Vector, key_in, unit_vectors
from .entry import IndexEntry, IndexModel
from .filters import IndexFilter, is_storable
from .nearest import NearestEntries
from .upkeep import IndexUpkeep, SegmentSizes

__all__ = ["IndexCount", "IndexFilter", "IndexStore"]

log = logging.getLogger(__name__)

_COMMIT_SECONDS = 0.5
_MAX_QUEUED = 4096
_OF_MODEL = "(SELECT number FROM models WHERE fingerprint = ?)"


class IndexCount(NamedTuple):
    """How many entries one model has of one source and label."""

    source: str
    label: str
    entries: int


class IndexStore:
    """The entries of an output folder, and their vectors.

    Thread-safe, and many processes may write while others read. It creates nothing until something
    is put, and reading needs no permission to write. Its methods raise OutputError.

    Attributes:
        path: The folder that has all of its files.
    """

    def __init__(self, folder: Path, sizes: SegmentSizes | None = None) -> None:
        self.path = folder.absolute() / STATE_FOLDER / "index"
        self._database = IndexDatabase(self.path / "entries.sqlite")
        self._upkeep = IndexUpkeep(self._database, sizes or SegmentSizes())
        self._queued: dict[tuple[str, str], tuple[IndexModel, IndexEntry, Vector]] = {}
        self._queue_lock, self._commit_lock = threading.Lock(), threading.Lock()
        self._writer: threading.Thread | None = None
        self._closing = threading.Event()
        self._search_lock = threading.Lock()
        self._searches: dict[int, NearestEntries] = {}
        self._counts: dict[str, tuple[object, list[IndexCount]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.close(wait=failure is None)

    @staticmethod
    def require() -> None:
        if not importlib.util.find_spec("lancedb"):
            raise SettingsError(
                "a search index needs lancedb. Install videoinfer with its [search] extra."
            )

    def put(self, model: IndexModel, entries: Sequence[IndexEntry], vectors: Vector) -> None:
        """Queue entries, each to replace any with its id. Readers see them within a second.

        `vectors` is `[len(entries), model.length]`. It waits only if the queue is full.
        """
        if not entries:
            return
        if vectors.shape != (expected := (len(entries), model.length)):
            raise ValueError(f"expected vectors of shape {expected}, not {vectors.shape}")
        if len(self._queued) >= _MAX_QUEUED:
            self.flush()
        with self._queue_lock:
            for entry, vector in zip(entries, np.array(vectors, np.float32), strict=True):
                self._queued[model.fingerprint, entry.id] = model, entry, vector
            self._start_writer()

    def flush(self) -> None:
        """Make durable what was put. What cannot be written stays queued."""
        with self._queue_lock:
            wanted = list(self._queued.items())
        if not wanted:
            return
        with self._commit_lock:
            # Callers that have waited here share one commit.
            if any(key in self._queued for key, _ in wanted):
                self._commit()

    def delete(
        self, source: str, *, fingerprint: str | None = None, after_frame: int | None = None
    ) -> list[str]:
        """Delete a file's entries, or those stored after that frame. Gives their thumbnails."""
        condition, values = "source = ? AND NOT is_live", list[object]([source])
        if fingerprint is not None:
            condition += f" AND +model = {_OF_MODEL}"
            values.append(fingerprint)
        if after_frame is not None:
            condition += " AND last_frame > ?"
            values.append(after_frame)
        return self._delete(condition, *values)

    def delete_files(self, sources: Sequence[str]) -> None:
        """Delete all entries of these files, in far fewer commits than one for each."""
        for start in range(0, len(sources), CHUNK_ROWS):
            names = sources[start : start + CHUNK_ROWS]
            self._delete(f"source IN ({', '.join('?' * len(names))}) AND NOT is_live", *names)

    def expire(self, before: float, limit: int = 1000) -> list[str]:
        """Delete the oldest of cameras' entries that had ended by then. Gives their thumbnails."""
        return self._delete("is_live AND wall_end <= ? ORDER BY wall_end", before, limit=limit)

    def file_sources(self) -> set[str]:
        """The names that have entries which are not a camera's."""
        query = "SELECT DISTINCT source FROM counts WHERE NOT is_live"
        return {source for (source,) in self._database.read(query)}

    def thumbnails(self, source: str) -> set[str]:
        """Those of a file's entries, of all models."""
        query = "SELECT thumbnail FROM entries WHERE source = ? AND NOT is_live"
        return {thumbnail for (thumbnail,) in self._database.read(query, source)}

    def entry_bytes(self) -> int:
        """The mean room on the disk of an entry without its thumbnail, or 0 if there is none."""
        size = 0
        for folder, _, names in os.walk(self.path):
            for name in names:
                with suppress(OSError):
                    size += Path(folder, name).stat().st_size
        entries = sum(
            count or 0 for (count,) in self._database.read("SELECT sum(count) FROM counts")
        )
        return size // entries if entries else 0

    def models(self) -> list[IndexModel]:
        """Those that have entries, the most lately written first."""
        query = "SELECT 1 FROM counts WHERE model = ? LIMIT 1"
        models = self._database.models().items()
        return [model for number, model in models if self._database.read(query, number)]

    def counts(self, fingerprint: str) -> list[IndexCount]:
        """In order of source and label."""
        query = (
            f"SELECT source, label, sum(count) FROM counts WHERE model = {_OF_MODEL} "
            "GROUP BY source, label ORDER BY source, label"
        )
        # Every search asks, and an archive has very many sources.
        revision = self._database.revision()
        known, counts = self._counts.get(fingerprint, (None, []))
        if known != revision:
            counts = [IndexCount(*row) for row in self._database.read(query, fingerprint)]
            self._counts[fingerprint] = revision, counts
        return counts.copy()

    def nearest(
        self, fingerprint: str, vector: Vector, count: int, filter: IndexFilter | None = None
    ) -> list[Match]:
        """The best of those that pass the filter, by cosine, each with its unit vector."""
        with self._search_lock:
            models = self._database.models()
            for gone in self._searches.keys() - models.keys():
                self._searches.pop(gone).close()
            number = next((n for n in models if models[n].fingerprint == fingerprint), None)
            if number is None or count < 1:
                return []
            if vector.shape != (models[number].length,):
                raise ValueError(f"expected {models[number].length} numbers, not {vector.shape}")
            search = self._searches.setdefault(number, NearestEntries(self._database, number))
            query = unit_vectors(np.asarray(vector, np.float32))
            return search.find(query, count, filter.to_sql() if filter else "")

    def get(self, fingerprint: str, id: str) -> Match | None:
        if not is_storable(id):
            return None
        found = self._database.matches(f"id = ? AND model = {_OF_MODEL}", id, fingerprint)
        return next(iter(found.values()), None)

    def of_track(self, fingerprint: str, source: str, track_id: int) -> list[Match]:
        """Oldest first. There are several if a camera has used that id again."""
        if not is_storable(source) or abs(track_id) >= 2**63:
            return []
        condition = f"source = ? AND track_id = ? AND +model = {_OF_MODEL} ORDER BY wall_start"
        return list(self._database.matches(condition, source, track_id, fingerprint).values())

    def update_segments(self, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Do the upkeep that earlier runs have left undone. For a store that is not written to."""
        self._upkeep.finish(interrupted)

    def close(self, *, wait: bool = True, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Flush, and free its thread, files and memory. It may be used again.

        Args:
            wait: If it has changed a large index, finish the upkeep, which can take some seconds.
                Otherwise that is left to the next run.
            interrupted: Ends that wait.
        """
        self._closing.set()
        if self._writer:
            self._writer.join()
        try:
            self.flush()
            if self._writer and wait and not interrupted():
                self._upkeep.finish(interrupted)
        finally:
            self._upkeep.stop()
            self._writer = None
            self._closing.clear()
            with self._search_lock:
                while self._searches:
                    self._searches.popitem()[1].close()
            self._database.close()

    def _start_writer(self) -> None:
        self._writer = self._writer or start_thread("index", self._write)

    def _write(self) -> None:
        is_failing = False
        while not self._closing.wait(_COMMIT_SECONDS):
            try:
                self.flush()
                is_failing = False
            except OutputError as error:
                if not is_failing:
                    log.warning("%s", error)
                is_failing = True
            else:
                self._upkeep.poll()

    def _commit(self) -> None:
        with self._queue_lock:
            queued = list(self._queued.items())
        for fingerprint in dict.fromkeys(key[0] for key, _ in queued):
            of_model = (item for item in queued if item[0][0] == fingerprint)
            while chunk := dict(islice(of_model, CHUNK_ROWS)):
                models, entries, vectors = zip(*chunk.values(), strict=True)
                self._database.insert(models[-1], entries, np.array(vectors))
                with self._queue_lock:
                    for key, item in chunk.items():
                        if self._queued[key] is item:
                            del self._queued[key]

    def _delete(self, condition: str, *values: object, limit: int = sys.maxsize) -> list[str]:
        self.flush()
        thumbnails: list[str] = []
        query = f"SELECT key, thumbnail FROM entries WHERE {condition} LIMIT ?"
        while size := min(CHUNK_ROWS, limit - len(thumbnails)):
            if not (rows := dict(self._database.read(query, *values, size))):
                break
            self._database.write(f"DELETE FROM entries WHERE {key_in(list(rows))}")
            thumbnails += rows.values()
            # For the upkeep.
            with self._queue_lock:
                self._start_writer()
        return thumbnails
