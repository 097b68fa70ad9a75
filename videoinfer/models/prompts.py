"""The setting `prompts`, which makes an image-text model a classifier of labels in words.

The network stays the embedder that it was, and its vectors meet the prompts' on the host. So
models that differ in their prompts share one engine, and new prompts need no new one.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, cast

import msgspec
import numpy as np

from ..devices.base import Array, Tensor
from ..errors import SettingsError
from .preprocess import RoiTable
from .probe import ProbeOutputs
from .settings import HeightWidth, Settings
from .tasks.base import Collect, GpuBatch, RowPredictions
from .tasks.vectors import ClassifyTask, EmbedTask
from .text_encoder import TextEncoder

# What a prompt must beat if it is scored by itself. CLIP has no score for one text alone, and
# SigLIP's own, which was trained on whole captions, is near 0 even for a label that fits.
_ANYTHING = "a photo of something"


class PromptTask(ClassifyTask):
    """Answers with the prompts that fit a picture best, as a classifier does with its classes."""

    uses = (*ClassifyTask.uses, "prompts")

    def __init__(self, probe: ProbeOutputs, encoder: TextEncoder) -> None:
        self._embedder, settings = EmbedTask(probe), probe.settings
        prompts = settings.prompts or ()
        if settings.names and len(settings.names) != len(prompts):
            raise SettingsError(
                f"it has {len(prompts)} prompts and {len(settings.names)} names. Give each prompt "
                "a name, or none."
            )
        encoder.require_match(self._embedder)
        vectors, self._bias = _encoded(encoder, prompts), encoder.logit_bias
        is_independent = settings.multi_label or len(prompts) == 1
        if is_independent and not settings.activation:
            vectors, self._bias = vectors - encoder.encode([_ANYTHING]), 0
        self._weights = encoder.logit_scale * vectors.T
        defaults = Settings(
            names=prompts,
            activation="sigmoid" if is_independent else "softmax",
            # One prompt would otherwise be every picture's label.
            confidence=0.5 if len(prompts) == 1 else None,
        )
        settings = msgspec.structs.replace(settings.over(defaults), task="classify")
        logits = np.zeros(len(prompts), np.float32)
        super().__init__(replace(probe, outputs=[logits], settings=settings))
        self.key = self._embedder.key

    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        embedded = self._embedder.queue(batch, selections)

        def collect(rows: RoiTable, tasks: Sequence[PromptTask]) -> RowPredictions:
            pairs = zip(tasks, cast(RowPredictions, embedded(rows, tasks)), strict=False)
            return [
                answer
                for task, run in groupby(pairs, key=lambda pair: pair[0])
                for answer in task._classified([embedding for _, embedding in run])
            ]

        return collect

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> RowPredictions:
        return self._classified(self._embedder.read(rows, outputs, size))

    def _classified(self, embeddings: Sequence[Any]) -> RowPredictions:
        vectors = np.stack([answer["embedding"] for answer in embeddings])
        # Not a matrix product, for which BLAS would wake threads that then spin.
        return self.answers(np.einsum("rl,lp->rp", vectors, self._weights) + self._bias)


def _encoded(encoder: TextEncoder, prompts: Sequence[str]) -> Array:
    seen: dict[bytes, str] = {}
    try:
        ids = encoder.token_ids(prompts)
    except SettingsError as error:
        raise SettingsError(f"prompts: {error}") from None
    for prompt, tokens in zip(prompts, ids, strict=True):
        # They would share one score between them.
        if (key := tokens.tobytes()) in seen:
            raise SettingsError(f"the prompts {seen[key]!r} and {prompt!r} read the same to it")
        seen[key] = prompt
    return encoder.encode(prompts)
