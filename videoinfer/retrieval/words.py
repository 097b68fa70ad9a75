"""Ranks entries by words."""

import numpy as np

from ..models.text_encoder import TextEncoder
from ..sinks.index.entry import IndexEntry, IndexModel
from ..sinks.index.store import IndexFilter, IndexStore


class WordRanker:
    """Finds the entries of one image-text model that words describe."""

    def __init__(self, encoder: TextEncoder, model: IndexModel) -> None:
        self._encoder, self._model = encoder, model

    def rank(
        self, store: IndexStore, text: str, count: int, filter: IndexFilter
    ) -> list[tuple[IndexEntry, float]]:
        encoder = self._encoder
        [query] = encoder.encode([f"a photo of {text}"])
        found = store.nearest(self._model.fingerprint, query, count, filter)
        logits = [encoder.logit_scale * float(v @ query) + encoder.logit_bias for _, v in found]
        pairs = zip(found, logits, strict=True)
        return [(entry, 1 / (1 + np.exp(-logit))) for (entry, _), logit in pairs if logit > -7]
