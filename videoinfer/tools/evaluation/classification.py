"""Scores a classifier on a folder of class folders."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from ...errors import SettingsError
from ...models.loaded import LoadedModel
from ...results import Result
from .dataset import Dataset
from .scoring import Figures, Outcomes, figure


class ClassificationScores:
    """How often an image's class is a classifier's first answer, or among its first five.

    Its attributes are those of `DetectionScores`.
    """

    def __init__(
        self,
        plain: LoadedModel,
        data: Dataset,
        matches: Mapping[str, str],
        confidence: float | None,
    ) -> None:
        own = plain.settings
        if len(own.labels or plain.task.names) < 2:
            raise SettingsError(f"{plain.name} has one class, so it would always have it first")
        self.images = [image for image in data.images if image.labels[0].name in matches]
        self.notes: list[str] = []
        self._matches, self._confidence = matches, confidence or 0.0
        has_threshold = confidence is not None or own.confidence is not None or own.multi_label
        self.settings = {"top_k": 5, "confidence": self._confidence if has_threshold else None}
        self._counts = {name: Counter[str]() for name in matches.values()}
        self._first_answers = defaultdict[str, list[tuple[float, bool]]](list)

    def add(self, number: int, result: Result) -> None:
        name = self._matches[self.images[number].labels[0].name]
        top = [entry for answer in result.attributes.values() for entry in answer["top"]]
        answers = [entry["label"] for entry in top]
        self._counts[name].update(labels=1, top1=name in answers[:1], top5=name in answers)
        if top:
            self._first_answers[answers[0]].append((top[0]["score"], answers[0] == name))

    def figures(self, model: LoadedModel) -> Figures:
        def of(counts: Counter[str], answers: list[tuple[float, bool]]) -> Figures:
            scores, right = np.array(answers, np.float32).reshape(-1, 2).T
            outcomes = Outcomes(scores[right > 0], scores[right == 0], labels := counts["labels"])
            shares = {k: figure(counts[k] / labels) if labels else None for k in ("top1", "top5")}
            return {"labels": labels, **shares, "suggested": outcomes.suggestion(self._confidence)}

        every = [answer for answers in self._first_answers.values() for answer in answers]
        classes = {name: of(own, self._first_answers[name]) for name, own in self._counts.items()}
        return of(sum(self._counts.values(), Counter()), every) | {"classes": classes}
