"""Whichever TensorRT is installed, and a built engine file loaded through it."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
from collections import deque
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DeviceError, ModelError
from ..network import InputSpec

log = logging.getLogger(__name__)

INSTALL = "Install videoinfer with its [nvidia] extra."


def installed_tensorrt() -> str | None:
    return next((name for name in ("tensorrt", "tensorrt_rtx") if find_spec(name)), None)


class TensorRtLibrary:
    """The installed module `trt`, with the one logger that it wants for the whole process."""

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.is_rtx = hasattr(trt, "ComputeCapability")
        errors = self._errors = deque[str](maxlen=3)

        class Logger(trt.ILogger):  # type: ignore[misc]
            """Keeps the last errors, for `failure`."""

            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                log.debug("TensorRT: %s", message)
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message)

        self.logger = Logger()

    def failure(self, action: str) -> ModelError:
        """TensorRT reports failure as None or False, and gives the cause only to the logger."""
        causes = " ".join(self._errors) or "it gave no reason"
        self._errors.clear()
        return ModelError(f"TensorRT cannot {action}: {causes}")


@functools.cache
def library() -> TensorRtLibrary:
    try:
        trt = import_module(installed_tensorrt() or "tensorrt")
    except (ImportError, OSError) as error:
        raise DeviceError(f"TensorRT cannot be loaded ({error}). {INSTALL}") from error
    return TensorRtLibrary(trt)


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
    """A built engine file, loaded on the current GPU, and the rows that a batch may have."""

    def __init__(self, path: Path) -> None:
        lib = self.library = library()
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
        self.min_rows = self.max_rows = shape[0]
        if self.input.batch is None:
            smallest, _, largest = self.engine.get_tensor_profile_shape(inputs[0], 0)
            self.min_rows, self.max_rows = smallest[0], largest[0]

    def dtype(self, name: str) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(library().trt.nptype(self.engine.get_tensor_dtype(name)))
        return dtype
