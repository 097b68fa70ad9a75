"""What a track remembers of a model's answers."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ...models.tasks.vectors import normalized
from ...results import Answer
from ..burst import Indices


def forget_dead_tracks(by_track: dict[int, Any], live: Indices) -> None:
    """Now and then, which keeps the cost small. Ids are never reused, so it changes no result."""
    if len(by_track) > 2 * len(live) + 32:
        for track in by_track.keys() - set(live.tolist()):
            del by_track[track]


class Memory:
    """One track's answer so far, kept as the latest, the best, or the outcome of a vote."""

    __slots__ = ("_count", "_totals", "answer")

    def __init__(self) -> None:
        self.answer: Answer | None = None
        self._totals: defaultdict[str, Any] = defaultdict(float)
        self._count = 0

    def add(self, answer: Answer | None, keep: str) -> None:
        if keep == "latest":
            self.answer = answer
        elif answer is None:
            return
        elif "embedding" in answer:
            self._totals["embedding"] += answer["embedding"]
            self.answer = {"embedding": normalized(self._totals["embedding"])}
        elif keep == "best":
            if self.answer is None or answer.get("score", 1) > self.answer.get("score", 1):
                self.answer = answer
        else:
            key = "label" if "label" in answer else "text"
            self._count += 1
            self._totals[str(answer.get(key))] += answer.get("score", 1)
            winner = max(self._totals, key=self._totals.__getitem__)
            self.answer = {key: winner, "score": round(self._totals[winner] / self._count, 4)}
