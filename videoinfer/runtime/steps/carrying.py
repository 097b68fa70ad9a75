"""What a track remembers of a model's answers."""

from __future__ import annotations

from collections import defaultdict
from numbers import Real
from typing import Any

import numpy as np

from ...models.tasks.vectors import normalized
from ...results import Prediction
from ..burst import Indices


def forget_dead_tracks(by_track: dict[int, Any], live: Indices) -> None:
    """Now and then, which keeps the cost small. Ids are never reused, so it changes no result."""
    if len(by_track) > 2 * len(live) + 32:
        for track in by_track.keys() - set(live.tolist()):
            del by_track[track]


class TrackAttributeCache:
    """One track's answer so far, kept as the latest, the best, or the outcome of a vote."""

    __slots__ = ("_candidates", "_count", "_totals", "answer")

    def __init__(self) -> None:
        self.answer: Prediction | None = None
        self._totals: defaultdict[str, Any] = defaultdict(float)
        self._candidates: dict[str, Prediction] = {}
        self._count = 0

    def to_data(self) -> list[Any]:
        return [self.answer, dict(self._totals), self._candidates, self._count]

    def restore(self, data: list[Any]) -> None:
        self.answer, totals, self._candidates, self._count = data
        self._totals.update(totals)

    def add(self, answer: Prediction | None, keep: str) -> None:
        """Raises TypeError or ValueError if a user's head gives what cannot be kept that way."""
        if keep == "latest":
            self.answer = answer
        elif answer is None:
            return
        elif keep == "best":
            if not isinstance(answer.get("score"), Real):
                raise ValueError("it has no score")
            if self.answer is None or answer["score"] > self.answer["score"]:
                self.answer = answer
        elif "embedding" in answer:
            self._totals[""] = self._totals[""] + np.asarray(answer["embedding"], np.float32)
            self.answer = answer | {"embedding": normalized(self._totals[""])}
        else:
            choice, score = answer.get("label", answer.get("text")), float(answer.get("score", 1))
            if not isinstance(choice, str):
                raise ValueError("it has no label, text or embedding to vote on")
            self._count += 1
            self._totals[choice] += score
            self._candidates[choice] = answer
            winner = max(self._totals, key=self._totals.__getitem__)
            share = round(self._totals[winner] / self._count, 4)
            self.answer = self._candidates[winner] | {"score": share}
