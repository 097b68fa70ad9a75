"""Ranks entries by words.

Note [Scoring words]: a contrastive model's logits compare texts for one picture, and not pictures
for one text. A blur lies near every text, so its cosine with "an elephant" can beat a dog's with
"a dog". So the query competes, for each entry, with two other explanations of it:

- Nothing in particular: the entry's mean logit over fixed, generic descriptions. This takes away
  what it scores for any text. The query must beat it by much, and by more if the view is poor.
- Something else: the best of those descriptions, which the query may trail but not by much. This
  keeps "a cat" from a clear dog, to which it is far nearer than most words are.

The score is the query's share in a softmax of the three. It depends on no other entry. But among
more entries some pass by chance, so the least score of a hit rises with their number. The mean is
linear, so the store ranks by it too: blurs cannot crowd out the candidates.
"""

import logging
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ..models.text_encoder import TextEncoder
from ..sinks.index.entry import IndexEntry, IndexModel
from ..sinks.index.store import IndexCount, IndexFilter, IndexStore
from ..util.memo import memoized
from .hit import Scored

log = logging.getLogger(__name__)

_TEMPLATE = "a photo of {}."
_SUBJECTS = """
a person, a man, a woman, a child, a crowd, a face, a hand, a worker, a cyclist, an athlete,
a car, a truck, a bus, a van, a motorbike, a bicycle, a train, a boat, an aircraft, a wheel,
a trailer, a machine, a dog, a cat, a bird, a horse, a cow, a sheep, a deer, a bear, a fish,
an insect, a rodent, a wild animal, a bag, a box, a bottle, a chair, a table, a bed, a screen,
a phone, a book, a toy, a ball, a tool, a cable, a lamp, clothes, a shoe, food, a sign, a pole,
a bin, a door, a window, a fence, a statue, a flag, a tree, a plant, grass, a rock, water, the sky,
snow, fire, a road, a pavement, a wall, a floor, a building, a street, a car park, a garden,
a field, a room, a shop, a factory, a blur, a shadow, darkness, a bright light, a pattern, noise,
text, an object, something, nothing
"""
_GENERIC = [_TEMPLATE.format(subject.strip()) for subject in _SUBJECTS.split(",")] + [
    "a photo.",
    "a blurry photo.",
    "a low resolution photo.",
    "a pixelated image.",
    "an out of focus close-up.",
    "security camera footage.",
]
# In logits: by how much a query must beat the mean, and by how much it may trail the best.
_MARGIN = 5.0
# The bonus, in logits, of an entry with the label that the query names and says no more of.
_SAME_LABEL = 2.0
# A hit needs odds of at least 1, and of (entries / _FEW_ENTRIES) ** _ODDS_GROWTH.
_FEW_ENTRIES, _ODDS_GROWTH = 100, 0.2
# The store's order ignores quality, so this many are re-ranked: fewer if large, for speed.
_CANDIDATES, _CANDIDATES_IF_LARGE, _LARGE = 400, 100, 50_000


class WordRanker:
    """Finds the entries of one image-text model that words describe. See Note [Scoring words]."""

    def __init__(self, encoder: TextEncoder, model: IndexModel) -> None:
        self._encoder, self._fingerprint = encoder, model.fingerprint
        # One text's vector stands for the tower's weights. All of them take seconds to encode.
        [sample] = encoder.encode(_GENERIC[:1])
        key = "generic descriptions", _GENERIC, sample.round(3).tolist()

        def encode() -> bytes:
            log.info("Preparing %s for words. This takes a while, and is done once.", model.name)
            return encoder.encode(_GENERIC).tobytes()

        stored = memoized(key, encode)
        self._generic = np.frombuffer(stored, np.float32).reshape(len(_GENERIC), -1)

    def rank(
        self, store: IndexStore, text: str, count: int, filter: IndexFilter, among: list[IndexCount]
    ) -> Scored:
        """The best matches, with their scores. `among` counts the filter's sources and labels."""
        total = sum(group.entries for group in among)
        min_odds = max(1, total / _FEW_ENTRIES) ** _ODDS_GROWTH
        text = text.strip().rstrip(".")
        label = _named_label(text, {group.label for group in among})
        if label:
            # A track is one object, which a plural describes badly.
            text = f"{'an' if label[0] in 'aeiou' else 'a'} {label}"
        [query] = self._encoder.encode([_TEMPLATE.format(text)])
        direction, scale = query - self._generic.mean(axis=0), self._encoder.logit_scale
        wanted = max(2 * count, _CANDIDATES if total < _LARGE else _CANDIDATES_IF_LARGE)
        if not (found := store.nearest(self._fingerprint, direction, wanted, filter)):
            return []
        entries, vectors = [entry for entry, _ in found], np.array([vector for _, vector in found])
        # By how much the query beats the mean generic description, and trails the best one.
        # Not `@`: BLAS's threads would keep spinning after so small a product.
        leads = scale * np.einsum("ij,j->i", vectors, direction)
        lags = scale * np.einsum("ij,kj->ik", vectors, self._generic - query).max(axis=1)
        odds = _odds(entries, leads, lags, label)
        best = [row for row in np.argsort(-odds)[:count] if odds[row] >= min_odds]
        return [(entries[row], float(odds[row] / (1 + odds[row]))) for row in best]


def _odds(
    entries: list[IndexEntry],
    leads: NDArray[np.float32],
    lags: NDArray[np.float32],
    label: str | None,
) -> NDArray[np.float64]:
    # Quality grows with a crop's side. Without the root, any large crop would beat a small match.
    priors = np.log([max(entry.quality, 1e-6) for entry in entries]) / 2
    priors += [_SAME_LABEL * (entry.label == label) for entry in entries]
    odds_against = np.exp(_MARGIN - leads - priors) + np.exp(lags.astype(float) - _MARGIN)
    return np.asarray(1 / odds_against)


def _named_label(text: str, labels: Iterable[str]) -> str | None:
    """The label, if the text is only its name, as "a car" and "Cars" are."""
    name = re.sub(r"^(an?|the|any|all) ", "", " ".join(text.casefold().split()))
    forms = name, name.removesuffix("s"), name.removesuffix("es"), name.replace("people", "person")
    by_name = {label.casefold(): label for label in labels if label}
    return next((by_name[form] for form in forms if form in by_name), None)
