"""Run vision models over many video streams."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from .errors import DeviceError, ModelError, SettingsError, SourceError, VideoInferError
from .version import __version__ as __version__

if sys.platform == "win32":
    raise ImportError(
        "videoinfer does not run on Windows, which lacks the file locks and inherited descriptors "
        "that it needs. Install it inside WSL 2: https://learn.microsoft.com/windows/wsl/install"
    )

# ONNX Runtime's wheels otherwise report to Microsoft. It reads this once, as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from .analytics.tracker import Tracker
    from .depth_map import DepthMap
    from .devices.buffer import Buffer
    from .frames import Image
    from .graph.builder import Graph
    from .jobs.python_run import run
    from .models.custom import Head
    from .models.preprocessor import Preprocessor
    from .models.settings import model
    from .results import Mask, Objects, Result
    from .retrieval.hit import Hit
    from .retrieval.searcher import Searcher, search
    from .runtime.model import Model
    from .runtime.pipeline import Pipeline
    from .tools.tables import read

__all__ = [
    "Buffer",
    "DepthMap",
    "DeviceError",
    "Graph",
    "Head",
    "Hit",
    "Image",
    "Mask",
    "Model",
    "ModelError",
    "Objects",
    "Pipeline",
    "Preprocessor",
    "Result",
    "Searcher",
    "SettingsError",
    "SourceError",
    "Tracker",
    "VideoInferError",
    "model",
    "read",
    "run",
    "search",
]

# Loaded on first use, so that importing the package costs nothing.
_MODULE_OF = {
    "Buffer": "devices.buffer",
    "DepthMap": "depth_map",
    "Graph": "graph.builder",
    "Head": "models.custom",
    "Hit": "retrieval.hit",
    "Image": "frames",
    "Mask": "results",
    "Model": "runtime.model",
    "Objects": "results",
    "Pipeline": "runtime.pipeline",
    "Preprocessor": "models.preprocessor",
    "Result": "results",
    "Searcher": "retrieval.searcher",
    "Tracker": "analytics.tracker",
    "model": "models.settings",
    "read": "tools.tables",
    "run": "jobs.python_run",
    "search": "retrieval.searcher",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
