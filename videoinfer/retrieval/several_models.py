"""Searches an index that several models have written.

Note [Several models]: an index has several models' vectors after a change of model, or if one is
for some classes only. Their scores cannot be compared. So each model ranks its own entries, and
the lists are interleaved. A track that two models hold is ranked only by the preferred one, and
leaves a gap in the other's list. If that list closed up, then with a second model for people,
every second hit for a person would be a car.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ..errors import ModelError, SettingsError
from ..sinks.index.database import Match
from ..sinks.index.entry import IndexEntry, IndexModel
from ..sinks.index.store import IndexCount, IndexStore
from .encoder import is_gone
from .hit import Scored

# A model's best entries, as many as are asked for. None if it cannot read such a query.
Ranker = Callable[[IndexModel, int], Scored | None]
_Ranked = tuple[IndexEntry, float, IndexModel]
# A later model is asked for this many beyond `top`, since an earlier one may hold some of them.
_SPARE = 100


class _Skipped(NamedTuple):
    """The entries of a model that could not answer the query, and why."""

    counts: list[IndexCount]
    reason: str
    lacks_text_tower: bool


def named_models(models: Sequence[IndexModel], name: str) -> list[IndexModel]:
    """Those with this name, fingerprint or file. Raises SettingsError if there is none."""
    chosen = [
        model
        for model in models
        if name in (model.fingerprint, model.name, model.file, model.file.partition("@")[0])
    ]
    if not chosen and os.path.isfile(name):
        # The file has moved. Its fingerprint is checked as it loads.
        moved = [model for model in models if Path(model.file).name == Path(name).name]
        renamed = [model for model in models if is_gone(model) or len(models) == 1]
        chosen = [replace(model, file=name) for model in moved or renamed]
    if not chosen:
        known = ", ".join(f"{model.name} ({model.fingerprint})" for model in models)
        raise SettingsError(f"the index has no model {name!r:.200}. It has {known}")
    return chosen


def interleave_rankings(
    store: IndexStore,
    models: Sequence[tuple[IndexModel, list[IndexCount]]],
    rank: Ranker,
    top: int,
    note: Callable[[str], None],
) -> list[_Ranked]:
    """The best `top` over models that are in order of preference. See Note [Several models]."""
    lists: list[list[_Ranked | None]] = []
    searched: list[tuple[IndexModel, list[IndexCount]]] = []
    skipped: list[_Skipped] = []
    for model, counts in models:
        try:
            found = rank(model, top + _SPARE * bool(searched))
        except ModelError as error:
            skipped.append(_Skipped(counts, str(error), lacks_text_tower=False))
            continue
        if found is None:
            reason = f"{model.name} has no text tower"
            skipped.append(_Skipped(counts, reason, lacks_text_tower=True))
            continue
        lists.append(
            [
                None
                if any(same_track(store, earlier, entry) for earlier, _ in searched)
                else (entry, score, model)
                for entry, score in found
            ]
        )
        searched.append((model, counts))
    if skipped and not searched:
        advice = ". Search by a picture, or index with an image-text model such as the default"
        reasons = "; ".join(skip.reason for skip in skipped)
        raise SettingsError(reasons + advice * all(skip.lacks_text_tower for skip in skipped))
    for counts, reason, lacks_text_tower in skipped:
        left = _by_source_and_label(counts)
        if lacks_text_tower:
            # No warning is due for tracks that a searched model holds too.
            left -= _by_source_and_label(chain(*(covered for _, covered in searched)))
        if left:
            note(f"{left.total():,} entries were left out: {reason}")
    return [ranked for ranked in chain(*zip_longest(*lists)) if ranked][:top]


def _by_source_and_label(counts: Iterable[IndexCount]) -> Counter[tuple[str, str]]:
    return Counter({(source, label): entries for source, label, entries in counts})


def same_track(store: IndexStore, model: IndexModel, entry: IndexEntry) -> Match | None:
    """That model's entry of the same track."""
    if entry.track_id is None:
        return store.get(model.fingerprint, entry.id)
    found = store.of_track(model.fingerprint, entry.source, entry.track_id)
    return next((match for match in found if _identity(match[0]) == _identity(entry)), None)


def _identity(entry: IndexEntry) -> tuple[object, ...]:
    """What must agree beside the track id, which another run may have given to another track."""
    if entry.is_live:
        # Each model updates an open track at its own times, so the ends and labels may differ.
        return (entry.wall_start,)
    return entry.start, entry.end, entry.label
