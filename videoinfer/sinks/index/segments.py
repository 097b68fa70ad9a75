"""LanceDB tables that make a large index quick to search.

Note [Segments]

A segment is a table of one model's entries in a range of keys, with LanceDB's IVF_RQ index. It is
built once and never changed, so no work or memory grows with the whole index, and a reader's cache
of it stays good. It holds nothing that the database lacks, and only proposes keys: scores come from
the database. Entries after the last segment are scanned.

Every partition is probed. Words lie far outside the pictures' cone, so that the nearest centroids
say little about where their matches are, and a filter may leave none near the query.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .database import STORED_NUMBER, IndexDatabase, Segment, Vector

_TABLE = "vectors"
_PARTITIONS = 16
_BITS = 4
# Fewer rows are not worth an index, and may be too few to train one.
_MIN_INDEXED_ROWS = 4096
# A longer query has the same nearest unit vectors. But estimates err by its distance from the
# centroid, which then counts for less, so that fewer rows need a closer look. Words gain most.
_QUERY_NORM = 2
_TEXTS = "source", "label"
_NUMBERS = "start_time", "end_time", "wall_start", "wall_end"
_REFUSED_IN_PATHS = re.compile("[\0-\x1f\x7f\ud800-\udfff]")


def segments_folder(database: IndexDatabase) -> Path:
    return database.path.with_name("segments")


class SegmentTable:
    """A segment's folder, opened. Its methods raise whatever LanceDB does."""

    def __init__(self, folder: Path) -> None:
        # This takes seconds, so no process that only writes entries does it.
        import lancedb

        self._descriptor: int | None = None
        if _REFUSED_IN_PATHS.search(location := str(folder)):
            self._descriptor = os.open(folder, os.O_RDONLY)
            location = f"/dev/fd/{self._descriptor}"
        # A cache of its own is freed with it.
        self._connection = lancedb.connect(location, session=lancedb.Session())
        self._table: Any = None
        self._row_ids = self._keys = np.empty(0)

    def build(self, database: IndexDatabase, segment: Segment, length: int) -> int:
        """Fill it from the database. Gives the number of entries that were read."""
        import pyarrow as pa
        from lancedb.index import IvfRq

        schema = pa.schema(
            [("key", pa.int64())]
            + [(name, pa.string()) for name in _TEXTS]
            + [(name, pa.float64()) for name in _NUMBERS]
            + [("vector", pa.list_(pa.float16(), _padded(length)))]
        )
        count = 0

        def batches() -> Iterator[Any]:
            nonlocal count
            names = ", ".join(schema.names)
            for rows in database.scan(names, segment.model, segment.first_key, segment.last_key):
                *columns, blobs = zip(*rows, strict=True)
                vectors = np.frombuffer(b"".join(blobs), STORED_NUMBER).reshape(-1, length)
                vectors = np.pad(vectors, ((0, 0), (0, _padded(length) - length)))
                lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), _padded(length))
                count += len(rows)
                # By distance, zeros would be nearer to words than any picture is.
                yield pa.record_batch([*columns, lists], schema=schema).filter(vectors.any(axis=1))

        reader = pa.RecordBatchReader.from_batches(schema, batches())
        table = self._connection.create_table(_TABLE, reader)
        if table.count_rows() >= _MIN_INDEXED_ROWS:
            config = IvfRq(num_partitions=_PARTITIONS, num_bits=_BITS, max_iterations=10)
            table.create_index("vector", config=config)
        return count

    def search(self, query: Vector, count: int, predicate: str) -> dict[int, float]:
        """The keys that are nearest to a unit vector, with estimates of their distances."""
        if self._table is None:
            table = self._connection.open_table(_TABLE)
            # Read once, so that no search needs the disk for them.
            rows = table.search().select(["key"]).with_row_id(True).to_arrow().sort_by("_rowid")
            self._row_ids, self._keys = rows["_rowid"].to_numpy(), rows["key"].to_numpy()
            self._table = table
        query = np.pad(_QUERY_NORM * query, (0, _padded(len(query)) - len(query)))
        search = self._table.search(query).nprobes(_PARTITIONS).limit(count)
        search = search.select(["_distance"]).with_row_id(True)
        found = (search.where(predicate, prefilter=True) if predicate else search).to_arrow()
        keys = self._keys[self._row_ids.searchsorted(found["_rowid"].to_numpy())]
        return dict(zip(keys.tolist(), found["_distance"].to_pylist(), strict=True))

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _padded(length: int) -> int:
    """RaBitQ packs eight dimensions into a byte."""
    return length + -length % 8
