"""Finds the entries of one model that are nearest to a vector. See Note [Segments]."""

import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...util.threads import executor
from .database import CHUNK_ROWS, IndexDatabase, Match, Segment, Vector, key_in, unpack_vectors
from .segments import SegmentTable, segments_folder

log = logging.getLogger(__name__)

_THREADS = 4
_MAX_CACHED_BLOCKS = 64
# Segments only estimate distances, so they are asked for this many more than are wanted.
_SPARE_CANDIDATES = 64


class _Block(NamedTuple):
    """The vectors of consecutive entries, some of which may since have been deleted."""

    keys: NDArray[np.int64]
    vectors: Vector


class NearestEntries:
    """Searches one model's entries, and keeps in memory what the next search needs."""

    def __init__(self, database: IndexDatabase, model: int) -> None:
        self._database, self._model = database, model
        self._tables: dict[str, SegmentTable] = {}
        self._first_cached_key = 0
        self._blocks: list[_Block] = []

    def find(self, query: Vector, count: int, predicate: str) -> list[Match]:
        segments = self._database.segments(self._model)
        for name in self._tables.keys() - {segment.name for segment in segments}:
            self._tables.pop(name).close()
        wanted, distances = count + _SPARE_CANDIDATES, dict[int, float]()
        with executor("index-search", _THREADS) as pool:
            searches = [pool.submit(self._search, s, query, wanted, predicate) for s in segments]
            blocks = self._after_segments(segments[-1].last_key + 1 if segments else 0)
            found = self._fetch(_ranked(blocks, query), count, predicate)
        for segment, search in zip(segments, searches, strict=True):
            try:
                distances |= search.result()
            except Exception as error:
                # Unless it has only just been replaced.
                if segment in self._database.segments(self._model):
                    path = segments_folder(self._database) / segment.name
                    log.warning(
                        "searches are slow, as %s cannot be read (%s). To mend it, delete that "
                        "folder, and run the job or the server again.",
                        *(path, error),
                    )
                blocks = self._read(segment.first_key, segment.last_key)
                found |= self._fetch(_ranked(blocks, query), count, predicate)
        found |= self._fetch(sorted(distances, key=distances.__getitem__), wanted, predicate)
        return sorted(found.values(), key=lambda match: -float(match[1] @ query))[:count]

    def close(self) -> None:
        while self._tables:
            self._tables.popitem()[1].close()

    def _search(
        self, segment: Segment, query: Vector, count: int, predicate: str
    ) -> dict[int, float]:
        if segment.name not in self._tables:
            folder = segments_folder(self._database) / segment.name
            # LanceDB would create it.
            folder.stat()
            self._tables[segment.name] = SegmentTable(folder)
        limit = count
        while True:
            distances = self._tables[segment.name].search(query, limit, predicate)
            if not segment.removed:
                return distances
            kept = self._database.read(f"SELECT key FROM entries WHERE {key_in(distances)}")
            # Deleted entries must not crowd out the others.
            if len(kept) >= count - _SPARE_CANDIDATES // 2 or len(distances) < limit:
                return {key: distances[key] for (key,) in kept}
            limit *= 4

    def _fetch(self, keys: list[int], count: int, predicate: str) -> dict[int, Match]:
        """At least the first `count` of these that still exist and pass, if there are so many."""
        found: dict[int, Match] = {}
        start, size = 0, min(count, CHUNK_ROWS)
        while start < len(keys) and len(found) < count:
            # `IS 1` keeps SQLite from choosing an index for the predicate.
            condition = f"{key_in(keys[start : start + size])} AND ({predicate or 1}) IS 1"
            found |= self._database.matches(condition)
            start, size = start + size, min(2 * size, CHUNK_ROWS)
        return found

    def _after_segments(self, first_key: int) -> Iterator[_Block]:
        """The entries that have no segment. Whole blocks of them are kept."""
        # A full cache starts again, since cameras fill it with entries that they then replace.
        if first_key != self._first_cached_key or len(self._blocks) == _MAX_CACHED_BLOCKS:
            self._first_cached_key, self._blocks = first_key, []
        yield from self._blocks
        for block in self._read(int(self._blocks[-1].keys[-1]) + 1 if self._blocks else first_key):
            if len(block.keys) == CHUNK_ROWS and len(self._blocks) < _MAX_CACHED_BLOCKS:
                self._blocks.append(block)
            yield block

    def _read(self, *keys_between: int) -> Iterator[_Block]:
        for rows in self._database.scan("key, vector", self._model, *keys_between):
            keys, blobs = zip(*rows, strict=True)
            yield _Block(np.array(keys), unpack_vectors(blobs))


def _ranked(blocks: Iterable[_Block], query: Vector) -> list[int]:
    # Not `@`, whose threads spin on after so small a product.
    scored = [(keys, np.einsum("ij,j->i", vectors, query)) for keys, vectors in blocks]
    if not scored:
        return []
    keys, scores = map(np.concatenate, zip(*scored, strict=True))
    ranked: list[int] = keys[np.argsort(-scores)].tolist()
    return ranked
