"""AMD's binding, wherever ROCm has put it, and its failures as ours."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

from ...errors import DeviceError, ModelError

INSTALL = (
    "With ROCm's package repository set up, run: sudo apt install migraphx. It has bindings for "
    "some versions of Python only (ls /opt/rocm/lib/migraphx.*.so). "
    "PyPI's migraphx is only a placeholder."
)
_OUT_OF_MEMORY = ("Memory not available", "Gpu allocation failed")
_importing = threading.Lock()


def _in_rocm() -> ModuleSpec | None:
    """The system's package puts it beside ROCm's libraries, where no virtual environment looks."""
    folder = Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib")
    return PathFinder.find_spec("migraphx", [str(folder)])


def _is_module(spec: ModuleSpec | None) -> bool:
    # ROCm also has a folder of that name, which Python takes for an empty package.
    return spec is not None and spec.origin is not None


def installed_migraphx() -> bool:
    return _is_module(find_spec("migraphx")) or _is_module(_in_rocm())


def library() -> Any:
    try:
        with _importing:
            if not _is_module(find_spec("migraphx")) and _is_module(spec := _in_rocm()):
                assert spec and spec.loader
                module = module_from_spec(spec)
                spec.loader.exec_module(module)
                sys.modules["migraphx"] = module
            module = import_module("migraphx")
    except (ImportError, OSError) as error:
        raise DeviceError(f"MIGraphX cannot be loaded ({error}). {INSTALL}") from error
    if not hasattr(module, "argument_from_pointer"):
        raise DeviceError(
            f"{module.__file__} is not AMD's MIGraphX; run: pip uninstall migraphx. {INSTALL}"
        )
    return module


@contextmanager
def migraphx_errors(action: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:  # What pybind11 makes of C++'s.
        if any(sign in str(error) for sign in _OUT_OF_MEMORY):
            raise MemoryError(str(error)) from error
        raise ModelError(f"MIGraphX cannot {action}: {error}") from error
