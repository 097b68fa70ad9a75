"""Values on their way between Lua and Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from lupa.lua55 import lua_type  # type: ignore[import-untyped]

from ...errors import SettingsError
from ...util.urls import redact

# A table with this key stands for the result of an earlier call: a model or a branch.
REFERENCE_KEY = "\0result"


@dataclass(frozen=True)
class Function:
    """Stands for a Lua function among the arguments of a call."""

    def __repr__(self) -> str:
        return "a function"


@dataclass(frozen=True)
class Reference:
    """The result of the call with this number, counted from 1. The stream is 0."""

    number: int


@dataclass(frozen=True)
class Call:
    """A call that a script made. `target` is the number of what it was called on."""

    line: int
    target: int | None
    name: str
    arguments: list[Any]

    @classmethod
    def from_lua(cls, table: Any) -> Call:
        fields = dict(table.items())
        given = {position: from_lua(value) for position, value in fields["arguments"].items()}
        arguments = [given.get(position + 1) for position in range(max(given, default=0))]
        return cls(fields["line"], fields.get("target"), fields["name"], arguments)


def from_lua(value: Any) -> Any:
    """For what calls.lua has copied, which is free of cycles. An empty table becomes a list."""
    kind = lua_type(value)
    if kind != "table":
        return Function() if kind else value
    items = {key: from_lua(item) for key, item in value.items()}
    if REFERENCE_KEY in items:
        return Reference(items[REFERENCE_KEY])
    positions = range(1, len(items) + 1)
    if all(position in items for position in positions):
        return [items[position] for position in positions]
    # Lua's order depends on the table's history, which a checkpoint does not hold.
    return dict(sorted(items.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def keywords(table: Any, convert: Callable[[Any], Any]) -> dict[str, Any]:
    """A table of `name = value`, or nil, with `convert` applied to all in it that is no table."""
    if table is None or table == []:
        return {}
    if not isinstance(table, list | dict):
        raise SettingsError(f"expected a table such as {{ name = value }}, got {type_name(table)}")
    for key, value in enumerate(table) if isinstance(table, list) else table.items():
        if not isinstance(key, str):
            raise SettingsError(f"{redact(repr(value)):.80} needs a name, as in {{ name = value }}")
    return {name: _converted(name, value, convert) for name, value in dict(table).items()}


def _converted(name: str, value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, Function):
        raise SettingsError(f"{name} cannot be a function")
    if isinstance(value, list):
        return [_converted(name, item, convert) for item in value]
    if isinstance(value, dict):
        return {key: _converted(name, item, convert) for key, item in value.items()}
    return convert(value)


_TYPE_NAMES = {type(None): "nil", bool: "a boolean", int: "a number", float: "a number"}
_TYPE_NAMES |= {str: "a string", list: "a table", dict: "a table", Function: "a function"}


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "a model or a stream")


def for_lua(value: Any) -> Any:
    """Only dicts, lists and scalars, since lupa would hand anything else over as an object."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype.kind in "biuf" else for_lua(value.tolist())
    if isinstance(value, str):
        # A file's name need not be valid Unicode.
        return value.encode(errors="replace")
    if isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {for_lua(str(key)): for_lua(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [for_lua(item) for item in value]
    return None
