"""A built TensorRT engine file, loaded on the current GPU."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ModelError
from ..base import InputSpec
from .library import library


def split_metadata(content: bytes) -> tuple[dict[str, str], bytes]:
    """Ultralytics puts a length and a JSON object ahead of the engine. Gives it in ONNX's form."""
    end = 4 + int.from_bytes(content[:4], "little")
    if content[4:5] != b"{" or content[end - 1 : end] != b"}":
        return {}, content
    try:
        metadata = json.loads(content[4:end])
    except ValueError as error:
        raise ModelError(f"the metadata at its start is damaged ({error})") from error
    return {key: str(value) for key, value in metadata.items()}, content[end:]


class TensorRtPlan:
    """Has `metadata` and `input` like an ONNX network, and the rows that a batch may have."""

    def __init__(self, path: Path) -> None:
        lib = library()
        trt = lib.trt
        self.metadata, content = split_metadata(path.read_bytes())
        self.digest = hashlib.sha256(content).hexdigest()
        # The runtime must outlive the engine.
        self._runtime = trt.Runtime(lib.logger)
        self.engine = self._runtime.deserialize_cuda_engine(content)
        if self.engine is None:
            raise lib.failure(f"load {path}, which is damaged or built for another GPU or version")

        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        inputs = [n for n in names if self.engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        self.output_names = [name for name in names if name not in inputs]
        if len(inputs) != 1 or self.dtype(inputs[0]) not in (np.float32, np.float16):
            raise ModelError(f"it needs one float32 or float16 input, but has {', '.join(inputs)}")
        for name in names:
            if self.engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
                raise ModelError(f"its tensor {name} is not linear; build it with default formats")

        shape = tuple(self.engine.get_tensor_shape(inputs[0]))
        self.input = InputSpec.of(inputs[0], self.dtype(inputs[0]), shape)
        self.fewest_rows = self.most_rows = shape[0]
        if self.input.batch is None:
            smallest, _, largest = self.engine.get_tensor_profile_shape(inputs[0], 0)
            self.fewest_rows, self.most_rows = smallest[0], largest[0]

    def dtype(self, name: str) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(library().trt.nptype(self.engine.get_tensor_dtype(name)))
        return dtype
