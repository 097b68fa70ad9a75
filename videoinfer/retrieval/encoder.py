"""Turns a query into a vector, with the model that made the stored ones."""

import os
import threading
from typing import cast

import numpy as np
from numpy.typing import NDArray

from ..errors import ModelError
from ..models import hub
from ..models.loaded import errors_naming
from ..models.tasks.vectors import EmbedTask
from ..models.text_encoder import text_encoder
from ..runtime.model import Model
from ..sinks.index.entry import IndexModel
from .words import WordRanker


class QueryEncoder:
    """One of an index's models on the CPU. Each tower is loaded when it is first needed.

    Thread-safe. Its methods raise ModelError if the model is gone, or is no longer the same.
    """

    def __init__(self, stored: IndexModel, closing: threading.Event) -> None:
        self._stored, self._closing = stored, closing
        self._lock = threading.RLock()
        self._model: Model | None = None
        self._words: WordRanker | None = None

    def embed(self, rgb: NDArray[np.uint8]) -> NDArray[np.float32]:
        [answer] = self._image_tower().commit(rgb).result().attributes.values()
        return np.asarray(answer["embedding"], np.float32)

    def word_ranker(self) -> WordRanker | None:
        """None if the model has no text tower."""
        stored = self._stored
        with self._lock:
            if self._words:
                return self._words
            # Otherwise a missing file would be reported as a model without a text tower.
            self._require_file()
            if encoder := text_encoder(stored.file, self._closing):
                # A hub's model that is pinned to a commit cannot change, but a file can.
                if not (hub.is_exported(stored.file) and "@" in stored.file):
                    task = cast(EmbedTask, self._image_tower()._task)
                    with errors_naming(stored.file):
                        encoder.require_match(task)
                self._words = WordRanker(encoder, stored)
            return self._words

    def close(self) -> None:
        with self._lock:
            if self._model:
                self._model.close()
            self._model = self._words = None

    def _image_tower(self) -> Model:
        stored = self._stored
        with self._lock:
            if not self._model:
                self._require_file()
                # A query is alone in its batch.
                model = Model(stored.file, device="cpu", batch_size=1, **stored.settings)
                if model.fingerprint != stored.fingerprint:
                    model.close()
                    raise ModelError(
                        f"{stored.file} has other weights or settings than made the index. "
                        "Give the original file as the model, or index again"
                    )
                self._model = model
            return self._model

    def _require_file(self) -> None:
        if is_gone(self._stored):
            raise ModelError(
                f"the index was made with {self._stored.file}, and there is no such file. "
                "If it has moved, give its new path as the model"
            )


def is_gone(model: IndexModel) -> bool:
    """Whether its file is missing. A model of the hub never is, since it is fetched again."""
    return os.path.isabs(model.file) and not os.path.isfile(model.file)  # noqa: PTH117
