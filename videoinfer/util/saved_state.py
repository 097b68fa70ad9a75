"""The state of rules, ops and sinks as bytes, which every later release must be able to open."""

import zlib
from collections import Counter, deque
from collections.abc import Iterable
from itertools import chain
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from ..errors import UnreadableState, UnsavableState

FORMAT = 1

Content = TypeVar("Content")


class _Wrapping(msgspec.Struct):
    """What is stored around a state: its format, its kind and a checksum."""

    format: int
    kind: str = msgspec.field(name="language")
    crc32: int
    content: bytes


def wrap(kind: str, content: object) -> bytes:
    body = msgspec.msgpack.encode(content)
    return msgspec.msgpack.encode(_Wrapping(FORMAT, kind, zlib.crc32(body), body))


def unwrap(kind: str, saved: bytes, schema: type[Content]) -> Content:
    try:
        wrapping = msgspec.msgpack.decode(saved, type=_Wrapping)
        if wrapping.format != FORMAT:
            raise UnreadableState(
                f"the saved state has format {wrapping.format}, and this release of "
                f"videoinfer reads format {FORMAT}"
            )
        if wrapping.kind != kind:
            raise UnreadableState(f"the saved state is of the kind {wrapping.kind!r}, not {kind!r}")
        if wrapping.crc32 != zlib.crc32(wrapping.content):
            raise damaged("its checksum is wrong")
        return msgspec.msgpack.decode(wrapping.content, type=schema)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise damaged(error) from None


def damaged(cause: object) -> UnreadableState:
    return UnreadableState(f"the saved state is damaged: {cause}")


# A state is stored as a flat list of items, `(kind, members)`, of which the first is the state
# itself. A member is a plain value or `[index]` of an item. So what was shared stays shared, and
# depth costs nothing.
_Item = tuple[str, list[Any]]

_PLAIN = frozenset({type(None), bool, float, bytes})
_MUTABLE: dict[str, Any] = {"list": list, "set": set, "dict": dict, "Counter": Counter}


def save_state(state: dict[str, Any]) -> bytes:
    """Raises UnsavableState, naming the key and the type, for a value that is not data."""
    items: list[_Item] = []
    # Each with the key of the state under which it was first found.
    found: list[tuple[Any, Any]] = [(state, None)]
    indices = {id(state): 0}

    def member(value: Any, key: Any) -> Any:
        kind = type(value)
        if (
            kind in _PLAIN
            or (kind is int and -(2**63) <= value < 2**63)
            or (kind is str and value.isascii())
        ):
            return value
        if id(value) not in indices:
            indices[id(value)] = len(found)
            found.append((value, key))
        return [indices[id(value)]]

    items.append(("dict", [member(part, pair[0]) for pair in state.items() for part in pair]))
    while len(items) < len(found):
        value, key = found[len(items)]
        kind, parts = _take_apart(value, key)
        items.append((kind, [member(part, key) for part in parts]))
    return wrap("Python", items)


def restore_state(saved: bytes) -> dict[str, Any]:
    """Raises UnreadableState unless the bytes are as `save_state` gave them."""
    items = unwrap("Python", saved, list[_Item])
    try:
        if items[0][0] != "dict":
            raise ValueError("it is not a dict")
        state: dict[str, Any] = _put_together(items)[0]
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise damaged(error) from None
    return state


def _take_apart(value: Any, key: Any) -> tuple[str, Iterable[Any]]:
    # Exact types only: a subclass would come back as its base, and behave differently.
    kind = type(value)
    if kind in (list, tuple, set, frozenset):
        return kind.__name__, value
    if kind in (dict, Counter):
        return kind.__name__, chain.from_iterable(value.items())
    if kind is deque:
        return "deque", [value.maxlen, *value]
    if kind is int:
        return "int", [value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True)]
    if kind is str:
        return "str", [value.encode(errors="surrogatepass")]
    name = kind.__name__
    if kind is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(value)
        if not array.dtype.hasobject:
            form = "array" if kind is np.ndarray else "scalar"
            layout = msgspec.json.encode(dtype_to_descr(array.dtype))
            return form, [layout, array.tobytes(), *array.shape]
        name += f" of {array.dtype}"
    raise UnsavableState(
        f"frame.state[{key!r:.80}] holds a value of type {name}, which is not data"
    )


def _put_together(items: list[_Item]) -> dict[int, Any]:
    made: dict[int, Any] = {}

    def values(members: list[Any]) -> list[Any]:
        return [made[member[0]] if isinstance(member, list) else member for member in members]

    # What can be filled later comes first, since only that can close a cycle.
    for index, (kind, members) in enumerate(items):
        if kind in _MUTABLE:
            made[index] = _MUTABLE[kind]()
        elif kind == "deque":
            made[index] = deque(maxlen=values(members[:1])[0])
    to_fill = list(made)

    waiting, opened = list(range(len(items))), set()
    while waiting:
        if (index := waiting.pop()) in made:
            continue
        kind, members = items[index]
        if index in opened:
            made[index] = _finished(kind, values(members))
        else:
            opened.add(index)
            waiting += [index, *(member[0] for member in members if isinstance(member, list))]

    for index in to_fill:
        kind, members = items[index]
        parts = values(members)
        if kind in ("dict", "Counter"):
            dict.update(made[index], zip(parts[::2], parts[1::2], strict=True))
        elif kind == "set":
            made[index].update(parts)
        else:
            made[index].extend(parts[1:] if kind == "deque" else parts)
    return made


def _finished(kind: str, parts: list[Any]) -> Any:
    match kind, parts:
        case "tuple", _:
            return tuple(parts)
        case "frozenset", _:
            return frozenset(parts)
        case "int", [bytes() as data]:
            return int.from_bytes(data, "big", signed=True)
        case "str", [bytes() as data]:
            return data.decode(errors="surrogatepass")
        case "array" | "scalar", [bytes() as layout, bytes() as data, *shape]:
            dtype = descr_to_dtype(msgspec.json.decode(layout))
            if not dtype.hasobject:
                array = np.ndarray(shape, dtype, data).copy()
                return array if kind == "array" else array[()]
    raise ValueError(f"it has an unknown item, {kind!r:.40}")
