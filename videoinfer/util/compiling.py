"""How this package's routines are compiled by Numba."""

from __future__ import annotations

import hashlib
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])
_njit: Any = numba.njit


def inner(function: Function) -> Function:
    """For routines that only compiled code calls. Without wrappers they compile much sooner."""
    return numba.extending.register_jitable(error_model="numpy")(function)


def inner_sum(function: Function) -> Function:
    """As `inner`, and free to reorder additions, which lets a sum use vector instructions."""
    return numba.extending.register_jitable(fastmath={"reassoc"})(function)


def entry(function: Function, arguments: tuple[Any, ...], *, nogil: bool) -> Function:
    """Compile for these argument types alone, or load from Numba's cache."""
    try:
        return cast(Function, _njit(arguments, nogil=nogil, cache=True)(function))
    except Exception as error:  # Unpickling a damaged file can raise anything.
        log.debug("cannot use Numba's cache for %s: %r", function.__name__, error)
    try:
        routine = _njit(nogil=nogil, cache=True)(function)
        routine.recompile()  # Empties the cache's index, so that the damaged file is replaced.
        routine.compile(arguments)
        routine.disable_compile()
        return cast(Function, routine)
    except (RuntimeError, OSError):
        # Nowhere to write a cache, as in a read-only container.
        return cast(Function, _njit(arguments, nogil=nogil)(function))


def source_version(*modules: ModuleType) -> int:
    """A number for a routine's closure, which changes with the source of the routines it calls.

    Numba's cache notices changes to a routine's own file and closure, but not to other files.
    """
    digest = hashlib.sha256()
    for module in modules:
        digest.update(Path(inspect.getfile(module)).read_bytes())
    return int.from_bytes(digest.digest()[:7])


def read_only(dtype: Any, dimensions: int) -> Any:
    """An array type that also takes writable arrays, so that one compilation serves both."""
    array: Any = numba.types.Array
    return array(numba.from_dtype(dtype), dimensions, "C", readonly=True)
