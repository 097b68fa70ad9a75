"""Finds the entries of one model that are nearest to a vector."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .database import CHUNK_ROWS, IndexDatabase, Match, StoredModel, Vector, among, unpack_vectors

_MAX_CACHED_BLOCKS = 64


class _Block(NamedTuple):
    """The vectors of consecutive entries, some of which may since have been deleted."""

    keys: NDArray[np.int64]
    vectors: Vector


class NearestEntries:
    """Searches one model's entries, and keeps in memory what the next search needs."""

    def __init__(self, database: IndexDatabase) -> None:
        self._database = database
        self._blocks: list[_Block] = []

    def find(self, stored: StoredModel, query: Vector, count: int, predicate: str) -> list[Match]:
        found = self._scan(stored, 0, query, count, predicate)
        return sorted(found.values(), key=lambda match: -float(match[1] @ query))[:count]

    def _scan(
        self, stored: StoredModel, after_key: int, query: Vector, count: int, predicate: str
    ) -> dict[int, Match]:
        scored = [(keys, vectors @ query) for keys, vectors in self._read(stored, after_key)]
        if not scored:
            return {}
        keys, scores = map(np.concatenate, zip(*scored, strict=True))
        return self._first(keys[np.argsort(-scores)].tolist(), count, predicate)

    def _first(self, keys: list[int], count: int, predicate: str) -> dict[int, Match]:
        found: dict[int, Match] = {}
        start, size = 0, min(count, CHUNK_ROWS)
        while start < len(keys) and len(found) < count:
            condition = among(keys[start : start + size])
            found |= self._database.matches(f"{condition} AND {predicate or 1}")
            start, size = start + size, min(2 * size, CHUNK_ROWS)
        return found

    def _read(self, stored: StoredModel, after_key: int) -> Iterator[_Block]:
        if len(self._blocks) == _MAX_CACHED_BLOCKS:
            self._blocks = []
        yield from self._blocks
        after_key = int(self._blocks[-1].keys[-1]) if self._blocks else after_key
        query = "SELECT key, vector FROM entries WHERE model = ? AND key > ? ORDER BY key LIMIT ?"
        while rows := self._database.read(query, stored.number, after_key, CHUNK_ROWS):
            keys, blobs = zip(*rows, strict=True)
            block, after_key = _Block(np.array(keys), unpack_vectors(blobs)), keys[-1]
            yield block
            if len(rows) < CHUNK_ROWS:
                return
            if len(self._blocks) < _MAX_CACHED_BLOCKS:
                self._blocks.append(block)
