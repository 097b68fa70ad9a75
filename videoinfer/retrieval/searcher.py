"""`Searcher` and `search`."""

import logging
import os
import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import chain
from os.path import realpath
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL.Image import Image

from ..errors import SettingsError
from ..sinks.index.entry import IndexEntry, IndexModel
from ..sinks.index.store import IndexCount, IndexFilter, IndexStore
from .appearances import same_object
from .encoder import QueryEncoder
from .filters import Names, When, filter_counts, parse_filter
from .hit import Hit, Scored
from .pictures import read_picture
from .several_models import Ranker, interleave_rankings, named_models, same_track

log = logging.getLogger(__name__)

MAX_TOP = 1000
Like = str | os.PathLike[str] | bytes | NDArray[np.uint8] | Image | Hit


class Searcher:
    """Searches the index of an output folder, also while a job or a server writes to it.

    Thread-safe. It loads models on the CPU when they are first needed, and keeps them until it is
    closed, so use one for many queries.

    Attributes:
        folder: The output folder's absolute path.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self._store = IndexStore(self.folder)
        self._encoders: dict[tuple[str, str], QueryEncoder] = {}
        self._closing = threading.Event()
        self._sources_with_clock: frozenset[str] = frozenset()

    def search(
        self,
        text: str | None = None,
        *,
        like: Like | None = None,
        top: int = 10,
        source: Names = None,
        label: Names = None,
        start: When = None,
        end: When = None,
        model: str | os.PathLike[str] | None = None,
        note: Callable[[str], None] | None = None,
    ) -> list[Hit]:
        """Search this folder. The arguments and errors are those of `videoinfer.search`."""
        if (text is None) == (like is None):
            raise SettingsError("search by words or by a picture: give one of them")
        if text is not None and not (isinstance(text, str) and any(map(str.isalnum, text))):
            raise SettingsError(f"the query {text!r:.60} has no words")
        if not isinstance(top, int | np.integer) or not 1 <= top <= MAX_TOP:
            raise SettingsError(f"top must be a whole number from 1 to {MAX_TOP:,}, not {top!r}")
        note = note or partial(log.warning, "%s")
        if not (models := self._chosen_models(model)):
            return []
        counts = {each.fingerprint: self._store.counts(each.fingerprint) for each in models}
        has_clock = partial(self._has_clock, models)
        filter = parse_filter(
            self.folder, [*chain(*counts.values())], source, label, start, end, note, has_clock
        )
        counts = {key: filter_counts(groups, filter) for key, groups in counts.items()}
        if text is not None:
            rank: Ranker = partial(self._by_words, text, counts, filter)
        elif entry := self._named_entry(like):
            models = self._preferred_for(models, entry)
            rank = partial(self._by_entry, entry, filter)
        else:
            # With a label, prefer the model of the fewest classes, and otherwise that of the most.
            if len(models) > 1:
                models = sorted(models, key=self._label_count, reverse=not filter.labels)
            rgb = read_picture(like.thumbnail if isinstance(like, Hit) else like)
            rank = partial(self._by_picture, rgb, filter)
        wanted = [(each, counts[each.fingerprint]) for each in models if counts[each.fingerprint]]
        ranked = interleave_rankings(self._store, wanted, rank, int(top), note)
        hits = [self._hit(*found) for found in ranked]
        is_by_clock = (filter.wall_start, filter.wall_end) != (None, None)
        if is_by_clock and not (hits or has_clock(filter.sources)):
            note("no entry has a clock time. Give start and end in seconds, or index with --clock")
        return hits

    def appearances(self, id: str | Hit) -> list[Hit]:
        """An entry, and the tracks of all sources that are surely its object, in order of time."""
        if not (entry := self._named_entry(id)):
            raise SettingsError(f"the index has no entry {getattr(id, 'id', id)!r:.60}")
        for model in self._preferred_for(self.models(), entry):
            if sought := same_track(self._store, model, entry):
                found = same_object(self._store, model.fingerprint, sought)
                return sorted((self._hit(*pair, model) for pair in found), key=_time_order)
        return []

    def hit(self, id: str) -> Hit | None:
        """The entry with this id."""
        found = self._find(id)
        return self._hit(found[1], 1, found[0]) if found else None

    def entry(self, source: str, track_id: int, wall_time: float | None = None) -> Hit | None:
        """A track's entry. A `wall_time` within it tells a camera from a file of that name."""
        for model in self.models():
            found = [
                entry for entry, _ in self._store.of_track(model.fingerprint, source, track_id)
            ]
            if wall_time is not None:
                # Events may be a little earlier than their tracks, and entries' ends lag behind.
                found = [
                    entry
                    for entry in found
                    if entry.wall_start is not None
                    and entry.wall_start - 1 <= wall_time <= (entry.wall_end or 0) + 60
                ]
            if found:
                return self._hit(found[-1], 1, model)
        return None

    def models(self) -> list[IndexModel]:
        """The models that have entries, the most recently written first."""
        return self._store.models()

    def close(self) -> None:
        """Free the models, and cancel any export of one that is under way."""
        self._closing.set()
        while self._encoders:
            self._encoders.popitem()[1].close()
        self._store.close()
        self._closing.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _chosen_models(self, wanted: str | os.PathLike[str] | None) -> list[IndexModel]:
        if not (models := self.models()):
            if os.path.isdir(self._store.path):
                return []
            raise SettingsError(
                f"{self.folder} has no search index. Make one with: videoinfer run VIDEOS --index "
                f"--out {self.folder}"
                if os.path.isdir(self.folder)
                else f"there is no folder {self.folder}"
            )
        return models if wanted is None else named_models(models, str(wanted))

    def _by_words(
        self,
        text: str,
        counts: dict[str, list[IndexCount]],
        filter: IndexFilter,
        model: IndexModel,
        count: int,
    ) -> Scored | None:
        if not (ranker := self._encoder(model).word_ranker()):
            return None
        return ranker.rank(self._store, text, count, filter, counts[model.fingerprint])

    def _by_picture(
        self, rgb: NDArray[np.uint8], filter: IndexFilter, model: IndexModel, count: int
    ) -> Scored:
        return self._by_vector(self._encoder(model).embed(rgb), filter, model, count)

    def _by_entry(
        self, entry: IndexEntry, filter: IndexFilter, model: IndexModel, count: int
    ) -> Scored:
        if match := same_track(self._store, model, entry):
            itself, vector = match
            found = self._by_vector(vector, filter, model, count + 1)
            return [(other, score) for other, score in found if other.id != itself.id]
        return self._by_picture(read_picture(self.folder / entry.thumbnail), filter, model, count)

    def _by_vector(
        self, query: NDArray[np.float32], filter: IndexFilter, model: IndexModel, count: int
    ) -> Scored:
        found = self._store.nearest(model.fingerprint, query, count, filter)
        return [(entry, float(vector @ query)) for entry, vector in found]

    def _has_clock(self, models: Sequence[IndexModel], sources: Collection[str]) -> bool:
        """Whether any of these sources, or of all if there are none, has wall times."""
        # Finding out costs as much as a query, so a yes is remembered.
        known = self._sources_with_clock
        if known.intersection(sources) if sources else known:
            return True
        any_wall_time = IndexFilter(sources=sources, wall_start=-np.inf)
        for model in models:
            if found := self._by_vector(np.ones(model.length, "f4"), any_wall_time, model, 1):
                self._sources_with_clock |= {found[0][0].source}
                return True
        return False

    def _hit(self, entry: IndexEntry, score: float, model: IndexModel) -> Hit:
        thumbnail = str(self.folder / entry.thumbnail)
        return Hit._of(replace(entry, thumbnail=thumbnail), score, model.name)

    def _named_entry(self, like: Like | None) -> IndexEntry | None:
        """The entry that `like` names, unless it is a picture or another folder's hit."""
        id = like.id if isinstance(like, Hit) else like
        if not (found := isinstance(id, str) and self._find(id)):
            return None
        entry = found[1]
        # Another folder has the same ids if its files have the same names.
        if isinstance(like, Hit) and realpath(like.thumbnail) != realpath(
            self.folder / entry.thumbnail
        ):
            return None
        return entry

    def _find(self, id: str) -> tuple[IndexModel, IndexEntry] | None:
        for model in self.models():
            if found := self._store.get(model.fingerprint, id):
                return model, found[0]
        return None

    def _preferred_for(self, models: Sequence[IndexModel], entry: IndexEntry) -> list[IndexModel]:
        """First those that hold the entry, and of those the one for the fewest classes."""
        return sorted(
            models,
            key=lambda model: (not same_track(self._store, model, entry), self._label_count(model)),
        )

    def _label_count(self, model: IndexModel) -> int:
        return len({count.label for count in self._store.counts(model.fingerprint)})

    def _encoder(self, model: IndexModel) -> QueryEncoder:
        key = model.fingerprint, model.file
        return self._encoders.setdefault(key, QueryEncoder(model, self._closing))


def _time_order(hit: Hit) -> tuple[Any, ...]:
    """Sources without a clock share no time, so they come last, by name."""
    if hit.wall_start is None:
        return True, hit.source, hit.start
    return False, hit.wall_start, hit.source


def search(
    folder: str | os.PathLike[str],
    text: str | None = None,
    *,
    like: Like | None = None,
    top: int = 10,
    source: Names = None,
    label: Names = None,
    start: When = None,
    end: When = None,
    model: str | os.PathLike[str] | None = None,
    note: Callable[[str], None] | None = None,
) -> list[Hit]:
    """Find the tracks and scenes of an output folder that match words or a picture, best first.

    Words that describe nothing there give an empty list. For many queries, keep a `Searcher`.

    Args:
        folder: The output of a job or a server with `--index`.
        text: A description, such as "a white van".
        like: In place of words: a JPEG, PNG or WebP file's path or bytes, an RGB array, a Pillow
            image, or a hit or its `id`.
        top: The most hits to give, up to 1,000.
        source: Only this source, or these.
        label: Only this class, or these.
        start: Only what was seen from then on: seconds of the source's own time, or a `datetime`,
            a `date` or their ISO 8601 form. Without a zone, they are in the folder's.
        end: Likewise, only what was seen until then.
        model: Only the entries of the model with this name, fingerprint or file.
        note: Is told of entries that could not be searched, and of filters that nothing can
            pass. By default those are logged as warnings.

    Raises:
        SettingsError: If an argument is wrong, there is no index, or no model can read the query.
    """
    with Searcher(folder) as searcher:
        return searcher.search(
            text,
            like=like,
            top=top,
            source=source,
            label=label,
            start=start,
            end=end,
            model=model,
            note=note,
        )
