"""Searches an index that several models have written.

Note [Several models]: an index has several models' vectors after a change of model, or if one is
for some classes only. Their scores cannot be compared. So each model ranks its own entries, and
the lists take turns. A track that two models hold is ranked only by the one that is preferred, but
uses up its turn in the other list. Otherwise, with a second model for people, every second hit for
a person would be a car.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from msgspec.structs import replace

from ..errors import ModelError, SettingsError
from ..sinks.index.database import Match
from ..sinks.index.entry import IndexEntry, IndexModel
from ..sinks.index.store import IndexCount, IndexStore
from .encoder import is_gone

Scored = list[tuple[IndexEntry, float]]
# A model's best entries, as many as are asked for. None if it cannot read such a query.
Ranker = Callable[[IndexModel, int], Scored | None]
_Ranked = tuple[IndexEntry, float, IndexModel]
# What a later model is asked for beyond `top`, since those that an earlier one holds are dropped.
_SPARE = 100


def named_models(models: Sequence[IndexModel], name: str) -> list[IndexModel]:
    """Those with this name, fingerprint or file. Raises SettingsError if there is none."""
    chosen = [
        own
        for own in models
        if name in (own.fingerprint, own.name, own.file, own.file.partition("@")[0])
    ]
    if not chosen and os.path.isfile(name):
        # The file has moved. Its fingerprint is checked as it loads.
        alike = [own for own in models if Path(own.file).name == Path(name).name]
        renamed = [own for own in models if is_gone(own) or len(models) == 1]
        chosen = [replace(own, file=name) for own in alike or renamed]
    if not chosen:
        known = ", ".join(f"{own.name} ({own.fingerprint})" for own in models)
        raise SettingsError(f"the index has no model {name!r:.200}. It has {known}")
    return chosen


def merged(
    store: IndexStore,
    models: Sequence[tuple[IndexModel, list[IndexCount]]],
    rank: Ranker,
    top: int,
    note: Callable[[str], None],
) -> list[_Ranked]:
    """The models are in order of preference. See Note [Several models]."""
    lists: list[list[_Ranked | None]] = []
    searched: list[tuple[IndexModel, list[IndexCount]]] = []
    skipped: list[tuple[list[IndexCount], str, bool]] = []
    for model, counts in models:
        try:
            found = rank(model, top + _SPARE * bool(searched))
        except ModelError as error:
            skipped.append((counts, str(error), False))
            continue
        if found is None:
            skipped.append((counts, f"{model.name} has no text tower", True))
            continue
        lists.append(
            [
                None
                if any(twin(store, own, entry) for own, _ in searched)
                else (entry, score, model)
                for entry, score in found
            ]
        )
        searched.append((model, counts))
    if skipped and not searched:
        advice = ". Search by a picture, or index with an image-text model such as the default"
        reasons = "; ".join(reason for _, reason, _ in skipped)
        raise SettingsError(reasons + advice * all(wordless for *_, wordless in skipped))
    for counts, reason, wordless in skipped:
        left = _by_source_and_label(counts)
        if wordless:
            # A second model for people leaves nobody out.
            left -= _by_source_and_label(chain(*(own for _, own in searched)))
        if left:
            note(f"{left.total():,} entries were left out: {reason}")
    return [ranked for ranked in chain(*zip_longest(*lists)) if ranked][:top]


def _by_source_and_label(counts: Iterable[IndexCount]) -> Counter[tuple[str, str]]:
    return Counter({(source, label): entries for source, label, entries in counts})


def twin(store: IndexStore, model: IndexModel, entry: IndexEntry) -> Match | None:
    """That model's entry of the same track."""
    if entry.track_id is None:
        return store.get(model.fingerprint, entry.id)
    found = store.of_track(model.fingerprint, entry.source, entry.track_id)
    return next((own for own in found if _identity(own[0]) == _identity(entry)), None)


def _identity(entry: IndexEntry) -> tuple[object, ...]:
    """Another run may have given the id to another track. Two of a camera's entries lag apart."""
    if entry.is_live:
        return (entry.wall_start,)
    return entry.start, entry.end, entry.label
