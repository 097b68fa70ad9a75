"""Turns words into vectors that can be compared with those of an image-text model's pictures."""

import threading
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..devices.base import cpu_count
from ..errors import ModelError, SettingsError
from .hub import text_tower_path
from .loaded import errors_naming
from .tasks.vectors import EmbedTask, normalized

# The key in a text tower's metadata. A change that old files cannot be read with needs another.
TEXT_KEY = "videoinfer_text_1"
# Far more than any tower takes, so that a book is refused before it is split into tokens.
_MAX_CHARACTERS = 2000
# ONNX Runtime keeps the memory of its largest batch.
_BATCH_SIZE = 8
# One text's matrices are too small to share out among more.
_MAX_THREADS = 8
# Unrelated towers have a cosine near 0. A quantised or differently normalised export stays above.
_MIN_GREY_COSINE = 0.5


class TextTowerInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a text tower's file says of itself, beside its weights.

    Attributes:
        tokenizer: A `tokenizer.json` that normalises and pads as in training.
        grey_vector: What its image tower makes of the probe's grey input, by which that is known.
    """

    tokenizer: msgspec.Raw
    logit_scale: float
    logit_bias: float = 0
    grey_vector: list[float] | None = None


class TextEncoder:
    """The text tower of an image-text model, on the CPU. Threads may use it at once.

    Attributes:
        logit_scale: With `logit_bias`, what the model was trained to make of a cosine: the logit
            is `logit_scale * cosine + logit_bias`. CLIP has no bias, so its is 0, and its logits
            mean something only beside each other.
    """

    def __init__(self, path: Path) -> None:
        import onnxruntime

        from ..engines.onnxruntime import onnxruntime_errors, session_options

        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise ModelError(
                "words need the library tokenizers. Install it with: "
                "pip install 'videoinfer[search]'"
            ) from None
        # By default ONNX Runtime counts the machine's cores, even those that we may not use.
        options = session_options(min(cpu_count(), _MAX_THREADS))
        with onnxruntime_errors():
            self._session = onnxruntime.InferenceSession(
                path, options, providers=["CPUExecutionProvider"]
            )
        stored = self._session.get_modelmeta().custom_metadata_map.get(TEXT_KEY, "{}")
        try:
            info = msgspec.json.decode(stored, type=TextTowerInfo)
            self._tokenizer = Tokenizer.from_buffer(bytes(info.tokenizer))
        except ValueError as error:
            raise ModelError(
                f"{path} is no text tower: its metadata {TEXT_KEY} cannot be read ({error})"
            ) from None
        self._max_tokens: int = (self._tokenizer.padding or {}).get("length") or 0
        if not self._max_tokens:
            raise ModelError(f"the tokenizer in {path} must pad to a fixed length")
        self._tokenizer.no_truncation()
        # A user's "</s>" is text, and not the end of it.
        self._tokenizer.encode_special_tokens = True
        self.logit_scale, self.logit_bias = info.logit_scale, info.logit_bias
        self._path, self._grey_vector = path, info.grey_vector

    def require_match(self, image_tower: EmbedTask) -> None:
        """Refuse another model's image tower, whose cosines with these texts would be noise."""
        ours = self._grey_vector or self.encode(["a photo"])[0]
        if len(ours) != image_tower.length:
            problem = f"their vectors have {image_tower.length} values and {len(ours)}"
        elif self._grey_vector and _cosine(ours, image_tower.grey_vector) < _MIN_GREY_COSINE:
            problem = "that was trained with an image tower that gives other vectors"
        else:
            return
        raise ModelError(f"it and its text tower {self._path} are not of one model: {problem}")

    def encode(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """A unit vector for each of one or more texts, as `[len(texts), length]`.

        Raises:
            SettingsError: If a text has no words, or more than the tower takes.
        """
        from ..engines.onnxruntime import onnxruntime_errors

        ids, name = self.token_ids(texts), self._session.get_inputs()[0].name
        with onnxruntime_errors():
            parts = [
                self._session.run(None, {name: ids[start : start + _BATCH_SIZE]})[0]
                for start in range(0, len(ids), _BATCH_SIZE)
            ]
        return normalized(np.concatenate(parts).astype(np.float32))

    def token_ids(self, texts: Sequence[str]) -> NDArray[np.int64]:
        """The tower's input, padded."""
        return np.array([self._token_ids(text) for text in texts], np.int64)

    def _token_ids(self, text: str) -> list[int]:
        shown = repr(text if len(text) <= 40 else f"{text[:40]}...")
        too_long = f"the text {shown} is too long: the model reads {self._max_tokens} tokens"
        too_long += ", of which a word is one or more"
        if len(text) > _MAX_CHARACTERS:
            raise SettingsError(too_long)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise SettingsError(f"the text {shown} is not valid UTF-8") from None
        tokens = self._tokenizer.encode(" ".join(text.split()))
        if len(tokens.ids) > self._max_tokens:
            raise SettingsError(too_long)
        if all(tokens.special_tokens_mask):
            raise SettingsError(f"the text {shown} has no words")
        return list(tokens.ids)


def _cosine(first: ArrayLike, second: ArrayLike) -> float:
    return float(normalized(np.asarray(first)) @ normalized(np.asarray(second)))


def text_encoder(file: str, closing: threading.Event | None = None) -> TextEncoder | None:
    """The encoder of the model with this name or path, or None if it has no text tower.

    A tower that is in the cache needs neither PyTorch nor the network. Setting `closing` ends the
    export of one that is not.
    """
    with errors_naming(file):
        path = text_tower_path(file, closing)
        return TextEncoder(path) if path else None
