"""Models that give one vector for an image: classifiers and embedders."""

import math
from collections.abc import Sequence

import numpy as np

from ...devices.base import Array, Tensor
from ...devices.gpu import Kernel
from ...results import Prediction
from ..heads import sigmoid, softmax
from ..preprocess import RoiTable
from ..probe import ProbeOutputs
from ..settings import HeightWidth, Settings
from .base import (
    Collect,
    GpuBatch,
    RowPredictions,
    Selection,
    SharedTask,
    class_names,
    require_floats,
    wanted_classes,
)

_THREADS = 128
_ACTIVATIONS = ("none", "softmax", "sigmoid")


def _vector(probe: ProbeOutputs) -> Array:
    output = probe.outputs[0]
    probe.require(output.squeeze().ndim <= 1, "one vector for each image")
    require_floats(probe, [output])
    return output.ravel()


class ClassifyTask(SharedTask):
    """Answers with the best classes and their scores."""

    uses: tuple[str, ...] = ("names", "activation", "confidence", "labels", "top_k", "multi_label")
    needs_normalization = True

    def __init__(self, probe: ProbeOutputs) -> None:
        scores, settings = _vector(probe), probe.settings
        # One score alone can only be a sigmoid's.
        independent = settings.multi_label or len(scores) == 1
        in_range = scores.min() >= 0 and scores.max() <= 1
        activated = in_range and (independent or abs(scores.sum(dtype=float) - 1) < 0.01)
        defaults = Settings(
            resize="stretch",
            activation="none" if activated else "sigmoid" if independent else "softmax",
            top_k=20 if settings.multi_label else 1,
        )
        self.settings = settings = settings.over(defaults)
        self.names = class_names(settings, len(scores))
        self._wanted = wanted_classes(self.names, settings.labels)
        self._top_k = min(settings.top_k or 1, len(scores))
        self._lists_top = settings.multi_label or (settings.top_k or 1) > 1
        default = 0.5 if settings.multi_label else -math.inf
        self._confidence = default if settings.confidence is None else settings.confidence
        self.key, self.selection = (settings.activation, self._top_k), Selection(self._wanted)

    def misreading(self, probe: ProbeOutputs) -> str | None:
        is_guessed = not probe.settings.activation
        if len(self.names) == 1 and is_guessed and self.settings.activation == "none":
            return (
                "its one score may be a logit or a probability. Set activation: to sigmoid for a "
                "logit, and otherwise to none."
            )
        return None

    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        top, staged = batch.result("top", (len(batch.rows), self._top_k, 2), np.float32)
        batch.stream.launch(
            Kernel("vectors", "top_classes", half=batch.half),
            (len(batch.rows),),
            (_THREADS,),
            batch.outputs[0],
            selections,
            np.int32(len(self.names)),
            np.int32(_ACTIVATIONS.index(self.settings.activation)),
            np.int32(self._top_k),
            top,
        )
        batch.stream.download(top, staged, "results")
        return lambda _, tasks: [
            task._answer(lines) for task, lines in zip(tasks, staged.tolist(), strict=False)
        ]

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> RowPredictions:
        return self.answers(outputs[0][: len(rows)].reshape(len(rows), -1).astype(np.float32))

    def answers(self, logits: Array) -> RowPredictions:
        """From `[rows, classes]` on the host."""
        scores = logits
        with np.errstate(over="ignore", invalid="ignore"):
            if self.settings.activation == "softmax":
                scores = softmax(logits)
            elif self.settings.activation == "sigmoid":
                scores = sigmoid(logits)
        wanted = np.flatnonzero(self._wanted)
        best = wanted[np.argsort(-logits[:, wanted], axis=1, kind="stable")[:, : self._top_k]]
        top = np.dstack([np.take_along_axis(scores, best, axis=1), best])
        return [self._answer(lines) for lines in top.tolist()]

    def _answer(self, lines: list[list[float]]) -> Prediction | None:
        top: list[Prediction] = [
            {"label": self.names[int(index)], "score": round(score, 4)}
            for score, index in lines
            if index >= 0 and score > self._confidence
        ]
        if not top:
            return None
        return top[0] | {"top": top} if self._lists_top else top[0]


class EmbedTask(SharedTask):
    """Answers with a vector of length 1, so that the dot product of two is their cosine.

    Attributes:
        grey_vector: The network's output for the probe's grey input.
    """

    needs_normalization = True

    def __init__(self, probe: ProbeOutputs) -> None:
        self.grey_vector = _vector(probe).astype(np.float32)
        self.length = len(self.grey_vector)
        self.settings = probe.settings.over(Settings(resize="stretch"))

    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        vectors, staged = batch.result("vectors", (len(batch.rows), self.length), np.float32)
        kernel = Kernel("vectors", "normalize_vectors", half=batch.half)
        arguments = batch.outputs[0], np.int32(self.length), vectors
        batch.stream.launch(kernel, (len(batch.rows),), (_THREADS,), *arguments)
        batch.stream.download(vectors, staged, "results")
        return lambda rows, _: [{"embedding": vector} for vector in staged[: len(rows)].copy()]

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> RowPredictions:
        vectors = outputs[0][: len(rows)].reshape(len(rows), -1).astype(np.float32)
        return [{"embedding": vector} for vector in normalized(vectors)]


def normalized(vectors: Array) -> Array:
    result: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return result
