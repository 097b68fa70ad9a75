"""ONNX Runtime sessions on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnxruntime

from ..errors import ModelError


@contextmanager
def onnxruntime_errors(who: str = "ONNX Runtime") -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions have no common base.
        raise ModelError(f"{who} cannot run it: {str(error).strip()}") from error


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its errors reach us as exceptions.
    options.log_severity_level = 4
    # Idle threads that spin would take the cores from the decoders.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def cpu_session(model: onnx.ModelProto, threads: int) -> Any:
    with onnxruntime_errors():
        return onnxruntime.InferenceSession(
            model.SerializeToString(), session_options(threads), providers=["CPUExecutionProvider"]
        )
