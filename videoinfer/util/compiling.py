"""Compiles routines with Numba, which is imported only when the first is compiled.

So a module may hold compiled routines beside its options, and still be quick to import.
"""

import hashlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])
# The functions that Numba has yet to be told of, each with its compiler options.
_unregistered: list[tuple[Callable[..., Any], dict[str, Any]]] = []
_lock = threading.Lock()


def inner(function: Function) -> Function:
    """For functions that only compiled code calls. Without wrappers they compile much sooner."""
    _unregistered.append((function, {"error_model": "numpy"}))
    return function


def inner_sum(function: Function) -> Function:
    """As `inner`, and free to reorder additions, which lets a sum use vector instructions."""
    _unregistered.append((function, {"fastmath": {"reassoc"}}))
    return function


def entry(function: Function, arguments: tuple[Any, ...], *, nogil: bool) -> Function:
    """Compile for these argument types alone, or load from Numba's cache."""
    import numba

    with _lock:
        while _unregistered:
            called, options = _unregistered.pop()
            numba.extending.register_jitable(**options)(called)
    njit: Any = numba.njit
    try:
        return cast(Function, njit(arguments, nogil=nogil, cache=True)(function))
    except Exception as error:  # Unpickling a damaged file can raise anything.
        log.debug("cannot use Numba's cache for %s: %r", function.__name__, error)
    try:
        routine = njit(nogil=nogil, cache=True)(function)
        routine.recompile()  # Empties the cache's index, so that the damaged file is replaced.
        routine.compile(arguments)
        routine.disable_compile()
        return cast(Function, routine)
    except (RuntimeError, OSError):
        # Nowhere to write a cache, as in a read-only container.
        return cast(Function, njit(arguments, nogil=nogil)(function))


def source_version(*files: str | Path) -> int:
    """A number for a routine's closure, which changes with the source of the functions it calls.

    Numba's cache notices changes to a routine's own file and closure, but not to other files.
    """
    source = b"".join(Path(file).read_bytes() for file in (__file__, *files))
    return int.from_bytes(hashlib.sha256(source).digest()[:7])


def array_type(dtype: Any, dimensions: int, *, readonly: bool = False) -> Any:
    """Numba's type for a contiguous array."""
    import numba

    array: Any = numba.types.Array
    return array(numba.from_dtype(dtype), dimensions, "C", readonly=readonly)


def read_only(dtype: Any, dimensions: int) -> Any:
    """An array type that also takes writable arrays, so that one compilation serves both."""
    return array_type(dtype, dimensions, readonly=True)
