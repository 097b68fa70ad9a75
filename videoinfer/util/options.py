"""Checks a table of options against its schema, with messages for the person who typed it."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from ..errors import SettingsError

Schema = TypeVar("Schema", bound=msgspec.Struct)
_SCALARS: dict[type, type] = {
    inspect.IntType: int,
    inspect.FloatType: float,
    inspect.BoolType: bool,
}


def unknown(kind: str, word: str, known: Iterable[str]) -> str:
    choices = list(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"unknown {kind} {word!r}; did you mean {by_lower_case[near[0]]!r}?"
    return f"unknown {kind} {word!r}; there are {', '.join(choices[:100]) or 'none'}"


def check_names(given: Iterable[str], known: Sequence[str], prefix: str = "") -> None:
    for key in given:
        if key not in known:
            raise SettingsError(prefix + unknown("option", key, known))


class OptionError(SettingsError):
    """An option has a value that it cannot take.

    Attributes:
        needs_conversion: If that value is or holds text, the type that it should have been.
    """

    needs_conversion: type | None = None


def parse_options(schema: type[Schema], values: Mapping[str, Any], origin: str) -> Schema:
    """None counts as not given. Raises SettingsError, with a message that starts with `origin`.

    The options that a schema names in `ONE_OR_MORE` take one word as well as a list.
    """
    check_names(values, schema.__struct_fields__, f"{origin}: ")
    given = {key: value for key, value in values.items() if value is not None}
    for key in getattr(schema, "ONE_OR_MORE", ()):
        if isinstance(given.get(key), str):
            given[key] = [given[key]]
    plain = msgspec.to_builtins(given, enc_hook=_plain)
    try:
        return msgspec.convert(plain, schema)
    except msgspec.ValidationError as error:
        # One at a time, to learn which it is.
        types = {field.name: field.type for field in msgspec.structs.fields(schema)}
        for key, value in given.items():
            _check_one(types[key], plain[key], f"{origin}: {key} cannot be {value!r:.80}")
        raise SettingsError(f"{origin}: {_in_words(error).removeprefix('object ')}") from None


def _check_one(kind: Any, value: Any, complaint: str) -> None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as cause:
        allowed = _alternatives(inspect.type_info(kind))
        words = [word for own in allowed for word in getattr(own, "values", ())]
        problem = f"choose from {', '.join(map(str, words))}" if words else _in_words(cause)
        error = OptionError(f"{complaint}: {problem}")
        if _has_text(value) and not any(isinstance(own, inspect.StrType) for own in allowed):
            wanted = (_SCALARS[type(own)] for own in allowed if type(own) in _SCALARS)
            error.needs_conversion = next(wanted, None)
        raise error from None


def _alternatives(info: Any) -> list[inspect.Type]:
    """The plain types that a union or a collection is made of."""
    inner = getattr(info, "types", None) or getattr(info, "item_types", None)
    inner = inner or ([info.item_type] if hasattr(info, "item_type") else [])
    return [own for part in inner for own in _alternatives(part)] or [info]


def _has_text(value: Any) -> bool:
    return any(map(_has_text, value)) if isinstance(value, list | tuple) else isinstance(value, str)


def _in_words(error: msgspec.ValidationError) -> str:
    """msgspec's message, without its notation."""
    text = str(error).partition(" - at `")[0]
    return text[0].lower() + text[1:].replace("`", "").replace(" | null", "")


def not_default(options: msgspec.Struct) -> dict[str, Any]:
    values = msgspec.structs.asdict(options)
    fields = msgspec.structs.fields(options)
    return {f.name: values[f.name] for f in fields if values[f.name] != f.default}


def as_shown(options: Any) -> dict[str, Any]:
    """What the user has chosen for a node, with no password."""
    return options.shown() if hasattr(options, "shown") else not_default(options)


def option_words(options: Any) -> list[str]:
    """The same as `name=value`, for a node that may have no options."""
    shown = {} if options is None else as_shown(options)
    return [f"{name}={msgspec.json.encode(value).decode()}" for name, value in shown.items()]


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays, and other collections. Anything else fails its check."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Iterable) else {"type": type(value).__name__}
