"""Whichever TensorRT is installed, and what it has to say."""

from __future__ import annotations

import functools
import logging
from collections import deque
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ...errors import DeviceError, ModelError

log = logging.getLogger(__name__)


def installed_tensorrt() -> str | None:
    return next((name for name in ("tensorrt", "tensorrt_rtx") if find_spec(name)), None)


class Library:
    """The module `trt` with its logger: TensorRT wants one for the whole process, never freed."""

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.is_rtx = hasattr(trt, "ComputeCapability")
        errors = self._errors = deque[str](maxlen=3)

        class Logger(trt.ILogger):  # type: ignore[misc]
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
def library() -> Library:
    try:
        trt = import_module(installed_tensorrt() or "tensorrt")
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"TensorRT cannot be loaded ({error}). Install videoinfer with its [nvidia] extra."
        ) from error
    return Library(trt)
