"""Whichever TensorRT is installed, with its logger and its standard plugins."""

import functools
import logging
import threading
from collections import deque
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ...errors import DeviceError, ModelError

log = logging.getLogger(__name__)

INSTALL = "Install videoinfer with its [nvidia] extra."
_loading = threading.Lock()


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
        # Until they are registered, an engine that uses one of them cannot be loaded.
        trt.init_libnvinfer_plugins(self.logger, "")

    def failure(self, action: str) -> ModelError | MemoryError:
        """TensorRT reports failure as None or False, and gives the cause only to the logger."""
        causes = " ".join(self._errors) or "it gave no reason"
        self._errors.clear()
        kind = MemoryError if "outofmemory" in causes.lower().replace(" ", "") else ModelError
        return kind(f"TensorRT cannot {action}: {causes}")


def library() -> TensorRtLibrary:
    # Models load side by side, and TensorRT would go on using a second one's logger once freed.
    with _loading:
        return _loaded()


@functools.cache
def _loaded() -> TensorRtLibrary:
    try:
        trt = import_module(installed_tensorrt() or "tensorrt")
    except (ImportError, OSError) as error:
        raise DeviceError(f"TensorRT cannot be loaded ({error}). {INSTALL}") from error
    return TensorRtLibrary(trt)
