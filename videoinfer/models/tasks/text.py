"""Reading a line of text by CTC, as PaddleOCR's recogniser and CRNN do.

The model scores the characters and a blank at each step along its input. The text is the best class
of each step, without repeats and blanks.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...devices.base import Array, Tensor
from ...devices.gpu import Kernel
from ...errors import ModelError
from ..heads import softmax
from ..preprocess import RoiTable
from ..probe import ProbeOutputs, are_scores
from ..settings import HeightWidth, Settings
from .base import (
    Collect,
    GpuBatch,
    RowPredictions,
    Selection,
    SharedTask,
    require_floats,
    wanted_classes,
)

# The probability and the number of the best class at each step.
Steps = list[list[float]]

_THREADS = 128
_DEFAULTS = Settings(resize="fit_height", channels="bgr", confidence=0.5)
_CENTRED = Settings(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
# Letters for Unicode's bidirectional classes: left to right, right to left, and a dot for neither.
_DIRECTIONS = {"L": "l", "EN": "l", "AN": "l", "R": "r", "AL": "r"}
_RUNS = re.compile(r"l[l.]*l|.")


def with_centred_pixels(settings: Settings) -> Settings:
    """Unless they say otherwise, pixels from -1 to 1, as PaddleOCR, CRNN and EasyOCR take them."""
    return settings if settings.states_normalization else settings.over(_CENTRED)


class Reading(dict[str, Any]):
    """The `text` and `score` of one row, with the `steps` by which rows can be joined."""

    steps: Steps


class TextTask(SharedTask):
    """Answers with the text of a line, and the mean probability of its characters.

    Attributes:
        step_count: Across the width of its input.
        blank: The class that is no character.
    """

    uses = ("names", "activation", "confidence", "labels")
    default_size = (48, 320)

    def __init__(self, probe: ProbeOutputs) -> None:
        settings, output = probe.settings, probe.outputs[0].squeeze()
        probe.require(output.ndim == 2, "[batch, steps, classes] or its transpose")
        require_floats(probe, [output])
        if not settings.names:
            raise ModelError("set names: its characters in the order of its classes, as a list")
        fits = [0 <= side - len(settings.names) <= 2 for side in output.shape]
        if not any(fits):
            raise ModelError(
                f"it has {len(settings.names)} names, but {probe.described}, which leaves no axis "
                "for those characters, a blank and perhaps a space. Correct names."
            )
        self._classes_first = not fits[1]
        steps = output.T if self._classes_first else output
        self.step_count, class_count = steps.shape
        # A grey image is blank all along.
        spare, usual = class_count - len(settings.names), np.bincount(steps.argmax(axis=1)).argmax()
        self.blank = class_count - 1 if usual == class_count - 1 and spare < 2 else 0
        # PaddleOCR's lists leave out the blank before them and the space behind.
        characters = [*settings.names, " "] if spare == 2 else [*settings.names]
        characters[self.blank : self.blank + (not spare)] = [""]
        self.names = tuple(characters)

        activated = are_scores(steps) and np.allclose(steps.sum(axis=1, dtype=float), 1, atol=0.05)
        settings = with_centred_pixels(settings).over(_DEFAULTS)
        # Padding is 0 once it is normalised.
        fill = round((settings.mean or (0,))[0] / (settings.scale or 1 / 255), 3)
        activation: Any = "none" if activated else "softmax"
        self.settings = settings.over(Settings(fill=fill, activation=activation))
        if self.settings.activation == "sigmoid":
            raise ModelError("the activation of the task 'text' is softmax or none")
        self._has_logits = self.settings.activation == "softmax"
        self._wanted = wanted_classes(self.names, settings.labels)
        self._wanted[self.blank] = 1
        self.key = class_count, self._classes_first, self._has_logits
        self.selection = Selection(self._wanted)

    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        best, staged = batch.result("characters", (len(batch.rows), self.step_count, 2), np.float32)
        layout = self.step_count, len(self.names), self._classes_first, self._has_logits
        batch.stream.launch(
            Kernel("text", "best_characters", half=batch.half),
            (self.step_count, len(batch.rows)),
            (_THREADS,),
            batch.outputs[0],
            selections,
            *map(np.int32, layout),
            best,
        )
        batch.stream.download(best, staged, "results")
        return lambda _, tasks: [
            task.reading(steps)
            for task, steps in zip(tasks, staged[: len(tasks)].tolist(), strict=True)
        ]

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> RowPredictions:
        values = self._by_step(outputs[0][: len(rows)])
        allowed = values if self._wanted.all() else np.where(self._wanted, values, -np.inf)
        best = allowed.argmax(axis=2)[..., None]
        scores = np.take_along_axis(self._probabilities(values), best, axis=2)
        return [self.reading(steps) for steps in np.dstack([scores, best]).tolist()]

    def _by_step(self, output: Array) -> Array:
        """`[rows, steps, classes]`."""
        if self._classes_first:
            return output.reshape(-1, len(self.names), self.step_count).transpose(0, 2, 1)
        return output.reshape(-1, self.step_count, len(self.names))

    def _probabilities(self, values: Array) -> Array:
        values = values.astype(np.float32, copy=False)
        return softmax(values) if self._has_logits else values

    def reading(self, steps: Steps) -> Reading:
        characters, total, before = [], 0.0, float(self.blank)
        for score, number in steps:
            if number != before and number != self.blank:
                characters.append(self.names[int(number)])
                total += score
            before = number
        text = _in_reading_order("".join(characters).strip())
        reading = Reading(text=text, score=round(total / len(characters), 4) if text else 0.0)
        reading.steps = steps
        return reading

    def disagreement(
        self, found: Sequence[Array], expected: Sequence[Array], size: HeightWidth
    ) -> str | None:
        """Compares probabilities, of which a few may shift where it is unsure."""
        ours, theirs = (self._probabilities(self._by_step(own[0])) for own in (found, expected))
        moved = float(np.abs(ours - theirs).sum(axis=2).mean() / 2)
        return f"{moved:.0%} of its probability goes to other classes" if moved > 0.15 else None


def _in_reading_order(text: str) -> str:
    """Steps go from left to right, also through Arabic and Hebrew, whose numbers do too."""
    if text.isascii():
        return text
    directions = "".join(_DIRECTIONS.get(unicodedata.bidirectional(own), ".") for own in text)
    if "r" not in directions:
        return text
    return "".join([text[slice(*run.span())] for run in _RUNS.finditer(directions)][::-1])
