"""How quickly a large index is searched, with what recall, and how much room it takes.

Usage: python -m benchmarks.micro.search [--entries N] [--vectors cone|random|FILE] [--sqlite-vec]

The entries are seed vectors plus noise, which forms clusters of objects and their near-duplicates.
The seeds of `cone` are made up, with the geometry of SigLIP's vectors. FILE is an .npz of real unit
vectors: some hundred `pictures`, and the `texts` to search for. `random` has no structure at all,
which is the hardest case. Recall is the share of the ten best, by exact cosine, among ten hits.

--sqlite-vec also measures that library, and needs it and apsw.
"""

import argparse
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from videoinfer.sinks.index.entry import IndexEntry, IndexModel
from videoinfer.sinks.index.store import IndexFilter, IndexStore

LENGTH, QUERIES, HITS, CHUNK = 768, 20, 10, 10_000
MODEL = IndexModel(fingerprint="0" * 16, name="seeded", length=LENGTH, file="seeded")
LABELS = ["car"] * 60 + ["person"] * 35 + ["truck"] * 4 + ["dog"]
# Each filter, and the same test on an array of entry numbers, which gives the exact answer.
FILTERS = {
    "no filter": (IndexFilter(), lambda n: n >= 0),
    "label, 60%": (IndexFilter(labels=["car"]), lambda n: n % 100 < 60),
    "label, 1%": (IndexFilter(labels=["dog"]), lambda n: n % 100 == 99),
    "source, 1,000": (IndexFilter(sources=["archive/0007.mp4"]), lambda n: n // 1000 == 7),
    "label and time": (
        IndexFilter(labels=["car"], wall_start=20_000.5, wall_end=60_000.5),
        lambda n: (n % 100 < 60) & (n >= 20_000) & (n <= 60_000),
    ),
}


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


class Vectors:
    """The entries' vectors, and queries by their kind."""

    def __init__(self, kind: str, entries: int) -> None:
        self.random, self.entries, self.clusters = np.random.default_rng(0), entries, None
        if kind == "random":
            self.queries = {"random": self.noise(QUERIES)}
            return
        seeds = self.cone() if kind == "cone" else np.load(kind)
        pictures = seeds["pictures"]
        self.spread = (pictures - pictures.mean(axis=0)) / len(pictures) ** 0.5
        self.clusters = self.grow(pictures, max(entries // 200, 1), 0.5, 0.15)
        self.queries = {
            "picture": self.grow(self.clusters, QUERIES, 0.4, 0.2),
            "text": seeds["texts"][:QUERIES],
        }

    def noise(self, count: int, length: int = LENGTH):
        return unit(self.random.standard_normal((count, length), np.float32))

    def cone(self):
        axis, directions = self.noise(1), self.noise(200) / np.arange(1, 201)[:, None] ** 0.6
        pictures = unit(axis + 0.75 * unit(self.noise(200, 200) @ directions))
        texts = unit(self.noise(QUERIES) + 0.12 * pictures[:QUERIES])
        return {"pictures": pictures, "texts": texts}

    def grow(self, parents, count: int, along_seeds: float, anywhere: float):
        picked = parents[self.random.integers(len(parents), size=count)]
        steps = self.random.standard_normal((count, len(self.spread)), np.float32) @ self.spread
        return unit(picked + along_seeds * steps + anywhere * self.noise(count))

    def chunks(self):
        for start in range(0, self.entries, CHUNK):
            numbers = np.arange(start, min(start + CHUNK, self.entries))
            if self.clusters is None:
                yield numbers, self.noise(len(numbers))
            else:
                objects = self.grow(self.clusters, CHUNK // 4, 0.4, 0.2)
                yield numbers, self.grow(objects, len(numbers), 0.12, 0.08)


def entry(number: int) -> IndexEntry:
    source, track, time = f"archive/{number // 1000:04}.mp4", number % 1000, number % 1000 + 0.04
    return IndexEntry(
        id=f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}",
        source=source,
        track_id=track,
        label=LABELS[number % 100],
        start=time,
        end=time + 1,
        wall_start=number,
        wall_end=number + 1,
        frame=number,
        time=time,
        box=(10.5, 20.5, 110.5, 220.5),
        file=None,
        quality=number % 10 / 10,
        thumbnail=f"{source}.thumbnails/{number}-{track}-01234567.jpg",
        is_live=False,
        last_frame=number,
    )


def time_searches(name: str, search, queries, best) -> None:
    """`search` gives the numbers of a query's hits, best first."""
    search(queries[0])
    seconds, recalls, processor = [], [], time.process_time()
    for query, expected in zip(queries, best, strict=True):
        started = time.perf_counter()
        found = search(query)
        seconds.append(time.perf_counter() - started)
        recalls.append(np.isin(expected, found[:10]).mean())
    processor = (time.process_time() - processor) / len(queries)
    print(
        f"{name:36} median {1000 * statistics.median(seconds):5.0f} ms, "
        f"worst {1000 * max(seconds):5.0f} ms, processor {1000 * processor:5.0f} ms, "
        f"recall {np.mean(recalls):.3f}",
        flush=True,
    )


def ten_best(scores, passes):
    numbers = np.flatnonzero(passes(np.arange(scores.shape[1])))
    return numbers[np.argsort(-scores[:, numbers])[:, :10]]


def measure_store(folder: Path, vectors: Vectors) -> dict:
    """Gives every query's exact scores, by kind."""
    scores, putting = {kind: [] for kind in vectors.queries}, 0.0
    with IndexStore(folder) as store:
        for numbers, chunk in vectors.chunks():
            entries, started = list(map(entry, numbers.tolist())), time.thread_time()
            store.put(MODEL, entries, chunk)
            store.flush()
            putting += time.thread_time() - started
            for kind, queries in vectors.queries.items():
                scores[kind].append(queries @ chunk.T)
    upkeep = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"An entry: {store.entry_bytes()} bytes without its thumbnail, "
        f"{1e6 * putting / vectors.entries:.0f} us to put, "
        f"{1e6 * (upkeep.ru_utime + upkeep.ru_stime) / vectors.entries:.0f} us of upkeep"
    )
    scores = {kind: np.concatenate(parts, axis=1) for kind, parts in scores.items()}
    with IndexStore(folder) as store:
        for kind, queries in vectors.queries.items():
            for name, (only, passes) in FILTERS.items():

                def search(query, only=only):
                    found = store.nearest(MODEL.fingerprint, query, HITS, only)
                    return [entry.frame for entry, _ in found]

                time_searches(f"{kind}, {name}", search, queries, ten_best(scores[kind], passes))
    return scores


def measure_sqlite_vec(folder: Path, vectors: Vectors, scores: dict) -> None:
    """Time its exact scan, and its scan of binary-quantised vectors with an exact re-ranking."""
    import apsw
    import sqlite_vec

    database = apsw.Connection(str(folder / "vec.sqlite"))
    database.enable_load_extension(True)
    database.load_extension(sqlite_vec.loadable_path())
    database.pragma("mmap_size", 2**31)
    database.execute(
        f"CREATE VIRTUAL TABLE floats USING vec0(vector float[{LENGTH}]);"
        f"CREATE VIRTUAL TABLE signs USING vec0(vector bit[{LENGTH}])"
    )
    everything = np.concatenate([chunk for _, chunk in vectors.chunks()])
    mean = everything.mean(axis=0)
    with database:
        for number, vector in enumerate(everything):
            signs = np.packbits(vector > mean).tobytes()
            database.execute(
                "INSERT INTO floats (rowid, vector) VALUES (?, ?);"
                "INSERT INTO signs (rowid, vector) VALUES (?, vec_bit(?))",
                (number, vector.tobytes(), number, signs),
            )

    def exactly(query):
        select = "SELECT rowid FROM floats WHERE vector MATCH ? AND k = ?"
        return [number for (number,) in database.execute(select, (query.tobytes(), HITS))]

    def by_signs(query):
        select = "SELECT rowid FROM signs WHERE vector MATCH vec_bit(?) AND k = 1000"
        signs = np.packbits(query > mean * (query @ mean) / (mean @ mean)).tobytes()
        numbers = np.array([number for (number,) in database.execute(select, (signs,))])
        return numbers[np.argsort(-(everything[numbers] * query).sum(axis=1))]

    for kind, queries in vectors.queries.items():
        best = ten_best(scores[kind], FILTERS["no filter"][1])
        time_searches(f"{kind}, sqlite-vec, exact", exactly, queries, best)
        time_searches(f"{kind}, sqlite-vec, 1,000 by signs", by_signs, queries, best)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--entries", type=int, default=1_000_000)
    parser.add_argument("--vectors", default="cone")
    parser.add_argument("--sqlite-vec", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scores = measure_store(Path(folder), Vectors(options.vectors, options.entries))
        if options.sqlite_vec:
            measure_sqlite_vec(Path(folder), Vectors(options.vectors, options.entries), scores)


if __name__ == "__main__":
    main()
