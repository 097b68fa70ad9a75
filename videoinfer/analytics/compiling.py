"""How this package's routines are compiled by Numba."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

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
    except (RuntimeError, OSError):
        # Nowhere to write a cache, as in a read-only container.
        return cast(Function, _njit(arguments, nogil=nogil)(function))


def read_only(dtype: Any, dimensions: int) -> Any:
    """An array type that also takes writable arrays, so that one compilation serves both."""
    array: Any = numba.types.Array
    return array(numba.from_dtype(dtype), dimensions, "C", readonly=True)
