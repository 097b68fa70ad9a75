"""The sink of the verb `index`: embeds the views that it is given, and stores their subjects."""

import hashlib
import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...analytics.views import Sightings, Subject, ViewChooser
from ...errors import OutputError, writing
from ...sources.names import THUMBNAILS_ENDING, utc_stamp
from ...util.saved_state import unwrap, wrap
from ..base import ResultBatch, SinkContext, SinkSource, SourceSink
from ..checkpoint import Checkpoint
from ..disk_space import DiskSpace
from ..output_dir import OutputDir
from .best_views import BestViews, Crop, IndexNode, KeptView, keep_best, mean_vector
from .entry import IndexEntry
from .search_page import remove_page
from .store import IndexStore

# Each keeps its frame alive until it is embedded. Past this, the source waits.
_MAX_WAITING_CROPS = 32
# How long a camera that is stopped waits for its last vectors.
_STOP_SECONDS = 1.0


class _Saved(msgspec.Struct):
    """The sink's part of a checkpoint: for each node, the views of its open subjects."""

    last_frame: int
    views: list[BestViews]


class _Due(NamedTuple):
    """A subject to store, with the views that it had when that was decided."""

    subject: Subject
    views: list[KeptView]


@dataclass(eq=False)
class _Work:
    """What a batch leaves to do once its new views have their vectors."""

    node: IndexNode
    last_frame: int
    due: list[_Due] = field(default_factory=list)
    views: list[KeptView] = field(default_factory=list)
    crops: list[Crop] = field(default_factory=list)
    vectors: Future[NDArray[np.float32]] | None = None

    @property
    def is_ready(self) -> bool:
        return not self.vectors or self.vectors.done()


class IndexSink(SourceSink[IndexNode]):
    """Stores a file's subject once, when it ends, and a camera's also while it is in view.

    Frames do not wait for the model: its answers are taken up with a later batch.
    """

    verb, frames = "index", "processed"

    def __init__(self, source: SinkSource, context: SinkContext) -> None:
        super().__init__(source, context)
        assert context.config.out
        self._folder = context.config.out
        self._store: IndexStore = context.services[IndexStore]
        self._views: dict[ViewChooser, BestViews] = {}
        self._waiting: deque[_Work] = deque()
        self._last_frame, self._deadline = -1, math.inf
        self._must_not_block = False
        self._is_rewound = source.is_live

    @classmethod
    def require(cls, options: object, context: SinkContext) -> None:
        context.require_folder(cls.verb)
        IndexStore.require()

    @classmethod
    def prepare(cls, options: object, context: SinkContext) -> None:
        assert context.config.out
        if IndexStore not in context.services:
            context.services[IndexStore] = IndexStore(context.config.out)

    def configure(self, options: Sequence[IndexNode]) -> None:
        kept = {node.chooser: self._views.get(node.chooser, {}) for node in options}
        self._end_subjects([node for node in self.options if node.chooser not in kept])
        self.options, self._views = options, kept
        for chooser in kept:
            chooser.outlast(self.context.config.keep_seconds or math.inf)

    def restore(self, source: SinkSource, checkpoint: Checkpoint) -> None:
        saved = unwrap(self.verb, checkpoint.sinks[self.verb], _Saved)
        self._views = dict(zip(self._views, saved.views, strict=True))
        self._last_frame = saved.last_frame
        self._rewind(saved.last_frame)

    def _rewind(self, after_frame: int | None, is_covering: bool = False) -> None:
        """Delete what an earlier run has stored of the frames that are about to be read."""
        self._is_rewound = True
        store, name = self._store, self._source.name
        # Without a job's ledger, nothing tells what earlier entries have covered.
        if is_covering and not self.context.config.checkpoints and store.delete(name):
            remove_page(self._folder)
        for fingerprint in {node.model.fingerprint for node in self.options}:
            store.delete(name, fingerprint=fingerprint, after_frame=after_frame)
        # Also those that never had an entry, since a crash may have come between the two.
        OutputDir(self._folder).remove_thumbnails(name, keep=store.thumbnails(name))

    def ignores(self, batch: ResultBatch) -> bool:
        # Noted, since `write` must not find work for itself on a thread that may not block.
        self._must_not_block = not (
            batch.sightings or (self._waiting and self._waiting[0].is_ready)
        )
        return self._must_not_block

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        if not self._is_rewound:
            is_covering = bool(batch.pixelated) and all(node.pixelate for node in self.options)
            self._rewind(None, is_covering)
        self._last_frame = batch.frames[-1] if batch.frames else self._last_frame
        for node in self.options:
            if node.chooser.covers_more(node.covered_labels(batch)):
                # After such a reload, no entry goes on with a view that shows too much.
                self._end_subjects([node])
            if batch.sightings and (sightings := batch.sightings.get(node.chooser)):
                self._waiting.append(self._take(node, sightings, batch))
        must_not_block, self._must_not_block = self._must_not_block, False
        if batch.sightings or not must_not_block:
            self._store_ready(_MAX_WAITING_CROPS)

    def checkpoint(self, source: SinkSource, checkpoint: Checkpoint) -> None:
        self._flush()
        for kept in self._views.values():
            for view in chain.from_iterable(own[1:] for own in kept.values()):
                view.jpeg = b""
        saved = _Saved(self._last_frame, list(self._views.values()))
        checkpoint.sinks[self.verb] = wrap(self.verb, saved)

    def end(self, source: SinkSource) -> None:
        self._end_subjects(self.options)
        self._flush()

    def interrupt(self) -> None:
        self._deadline = time.monotonic() + (0 if self._source.spec.can_reread else _STOP_SECONDS)

    def close(self) -> None:
        try:
            # What does not resume gets its entries' last times now.
            if not self._source.spec.can_reread:
                self.end(self._source)
        finally:
            while self._waiting:
                self._release(self._waiting.popleft())

    def _has_room(self) -> bool:
        disk = self.context.service(DiskSpace)
        return not self._source.is_live or disk.has_room(self._folder, "crops")

    def _take(self, node: IndexNode, sightings: Sightings, batch: ResultBatch) -> _Work:
        work, best = _Work(node, self._last_frame), self._views[node.chooser]
        if sightings.candidates and self._has_room():
            work.views, work.crops = keep_best(
                best, sightings.candidates, batch, node, self.context
            )
        if work.crops:
            work.vectors = node.embed(work.crops, self.context.device)
        work.due += [_Due(own, best.get(own.key, [])) for own in sightings.current]
        work.due += [_Due(own, best.pop(own.key, [])) for own in sightings.ended]
        return work

    def _end_subjects(self, nodes: Sequence[IndexNode]) -> None:
        for node in nodes:
            kept, subjects = self._views[node.chooser], node.chooser.subjects.copy().values()
            due = [_Due(subject.copy(), kept.pop(subject.key, [])) for subject in subjects]
            # Beyond every checkpoint, so that a run which goes on from one deletes them.
            self._waiting.append(_Work(node, self._last_frame + 1, due))

    def _flush(self) -> None:
        self._store_ready(0)
        with self._going_on():
            self._store.flush()

    def _store_ready(self, max_crops: int) -> None:
        """Do the work whose vectors have come, and wait for more until so few crops are left."""
        waiting = self._waiting
        while waiting and (
            waiting[0].is_ready or sum(len(work.crops) for work in waiting) > max_crops
        ):
            work, vectors = waiting[0], waiting[0].vectors
            if vectors and time.monotonic() < self._deadline and wait([vectors], 0.1).not_done:
                continue
            if vectors and vectors.done():
                for view, vector in zip(work.views, vectors.result(), strict=True):
                    view.vector = vector.astype("<f2").tobytes()
            elif vectors:
                if self._source.spec.can_reread:
                    return
                self._warn("the index's model was behind, so the last tracks may have no entries")
            self._release(waiting.popleft())
            with self._going_on():
                self._put(work)

    def _release(self, work: _Work) -> None:
        if work.crops:
            # Freeing the last frame of a closed decoder would abort a CUDA graph capture.
            with self.context.device.activate():
                work.crops.clear()

    def _put(self, work: _Work) -> None:
        # A camera that was stopped makes do with the vectors that have come.
        due = [_Due(subject, [own for own in views if own.vector]) for subject, views in work.due]
        due = [own for own in due if own.views and own.views[0].jpeg]
        if not (due and self._has_room()):
            return
        vectors = np.array([mean_vector(own.views) for own in due])
        if not np.isfinite(vectors).all():
            raise OutputError(f"{work.node.model.name} gave a vector that is not finite")
        entries = [self._entry(work, subject, best) for subject, (best, *_) in due]
        for entry, own in zip(entries, due, strict=True):
            _write(self._folder / entry.thumbnail, own.views[0].jpeg)
        self._store.put(work.node.model, entries, vectors)

    def _entry(self, work: _Work, subject: Subject, best: KeptView) -> IndexEntry:
        source, node, first, last = self._source, work.node, subject.first, subject.last
        track_id = None if node.scene else subject.key
        # A camera's frames count from 0 again in every run.
        stamp = f"{utc_stamp(first.wall_time)}-" if source.is_live and first.wall_time else ""
        parts = first.frame, "scene" if node.scene else track_id
        name = "{}-{}-{}".format(*parts, _digest(node.model.fingerprint, node.scene)[:8])
        thumbnail = f"{source.name}{THUMBNAILS_ENDING}/{stamp}{name}.jpg"
        x0, y0, x1, y1 = (round(side, 1) for side in best.box)
        return IndexEntry(
            id=_digest(thumbnail)[:20],
            source=source.name,
            track_id=track_id,
            label=subject.label,
            start=round(first.seconds, 6),
            end=round(last.seconds, 6),
            wall_start=first.wall_time and round(first.wall_time, 3),
            wall_end=last.wall_time and round(last.wall_time, 3),
            frame=best.frame,
            time=round(best.time, 6),
            box=(x0, y0, x1, y1),
            file=best.file,
            quality=round(best.quality, 4),
            thumbnail=thumbnail,
            is_live=source.is_live,
            last_frame=work.last_frame,
        )


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _write(path: Path, jpeg: bytes) -> None:
    """A camera's may be read while it is replaced."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(".part")
        temporary.write_bytes(jpeg)
        temporary.replace(path)
