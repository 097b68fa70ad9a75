"""What an `infer` on tracked objects remembers of each track."""

from collections import defaultdict
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from ..models.tasks.vectors import normalized
from ..results import Mask, Prediction
from .batch import Indices

_MASK_KEY = "\0mask"


@dataclass(slots=True, eq=False)
class TrackAttributeCache:
    """One track's prediction so far, kept as the latest, the best, or the outcome of a vote."""

    prediction: Prediction | None = None
    _totals: defaultdict[str, Any] = field(default_factory=lambda: defaultdict(float))
    _candidates: dict[str, Prediction] = field(default_factory=dict)
    _count: int = 0

    def to_data(self) -> list[Any]:
        return [self.prediction, dict(self._totals), self._candidates, self._count]

    def restore(self, data: list[Any]) -> None:
        self.prediction, totals, self._candidates, self._count = data
        self._totals.update(totals)

    def add(self, prediction: Prediction | None, keep: str) -> None:
        """Raises TypeError or ValueError if a user's head gives what cannot be kept that way."""
        if keep == "latest":
            self.prediction = prediction
        elif prediction is None:
            return
        elif keep == "best":
            if not isinstance(prediction.get("score"), Real):
                raise ValueError("it has no score")
            if self.prediction is None or prediction["score"] > self.prediction["score"]:
                self.prediction = prediction
        elif "embedding" in prediction:
            self._totals[""] = self._totals[""] + np.asarray(prediction["embedding"], np.float32)
            self.prediction = prediction | {"embedding": normalized(self._totals[""])}
        else:
            choice = prediction.get("label", prediction.get("text"))
            score = float(prediction.get("score", 1))
            if not isinstance(choice, str):
                raise ValueError("it has no label, text or embedding to vote on")
            self._count += 1
            self._totals[choice] += score
            self._candidates[choice] = prediction
            winner = max(self._totals, key=self._totals.__getitem__)
            share = round(self._totals[winner] / self._count, 4)
            self.prediction = self._candidates[winner] | {"score": share}


class TrackAttributeCaches(defaultdict[int, TrackAttributeCache]):
    """The `State` of an `infer` on tracked objects: a cache for each track."""

    def __init__(self) -> None:
        super().__init__(TrackAttributeCache)

    def to_data(self) -> dict[int, Any]:
        return {track: _without_masks(cache.to_data()) for track, cache in self.items()}

    def restore(self, data: dict[int, Any]) -> None:
        for track, cache in data.items():
            self[track].restore(_with_masks(cache))


def forget_dead_tracks(by_track: dict[int, Any], live: Indices) -> None:
    """Now and then, which keeps the cost small. Ids are never reused, so it changes no result."""
    if len(by_track) > 2 * len(live) + 32:
        for track in by_track.keys() - set(live.tolist()):
            del by_track[track]


def _without_masks(value: Any) -> Any:
    if isinstance(value, Mask):
        return {_MASK_KEY: (value._toggles, value._shape)}
    if isinstance(value, dict):
        return {key: _without_masks(item) for key, item in value.items()}
    return list(map(_without_masks, value)) if isinstance(value, list) else value


def _with_masks(value: Any) -> Any:
    if isinstance(value, dict):
        if _MASK_KEY in value:
            return Mask(*value[_MASK_KEY])
        return {key: _with_masks(item) for key, item in value.items()}
    return list(map(_with_masks, value)) if isinstance(value, list) else value
