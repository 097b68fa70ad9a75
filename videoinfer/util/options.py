"""Checks a table of options against its schema, with messages for the person who typed it."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from ..errors import SettingsError

Schema = TypeVar("Schema", bound=msgspec.Struct)


def unknown(kind: str, word: str, known: Iterable[str]) -> str:
    choices = list(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"unknown {kind} {word!r}; did you mean {by_lower_case[near[0]]!r}?"
    return f"unknown {kind} {word!r}; there are {', '.join(choices[:100]) or 'none'}"


def parse_options(schema: type[Schema], values: Mapping[str, Any], origin: str) -> Schema:
    """None counts as not given. Raises SettingsError, with a message that starts with `origin`."""
    for key in values:
        if key not in schema.__struct_fields__:
            raise SettingsError(f"{origin}: {unknown('option', key, schema.__struct_fields__)}")
    given = {key: value for key, value in values.items() if value is not None}
    try:
        return msgspec.convert(msgspec.to_builtins(given, enc_hook=_plain), schema)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        problem = problem[0].lower() + problem[1:].replace("`", "").replace(" | null", "")
        if key := place.rstrip("`").partition("[")[0]:
            problem = f"{key} cannot be {given[key]!r:.80}: {_choices(schema, key) or problem}"
        raise SettingsError(f"{origin}: {problem.removeprefix('object ')}") from None


def not_default(options: msgspec.Struct) -> dict[str, Any]:
    values = msgspec.structs.asdict(options)
    fields = msgspec.structs.fields(options)
    return {f.name: values[f.name] for f in fields if values[f.name] != f.default}


def as_shown(options: Any) -> dict[str, Any]:
    """What the user has chosen for a node, with no password."""
    return options.shown() if hasattr(options, "shown") else not_default(options)


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays, and other collections. Anything else fails its check."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Iterable) else {"type": type(value).__name__}


def _choices(schema: type[msgspec.Struct], key: str) -> str | None:
    info: Any = msgspec.inspect.type_info(schema)
    kind = next(field.type for field in info.fields if field.name == key)
    for option in getattr(kind, "types", [kind]):
        if isinstance(option, msgspec.inspect.LiteralType):
            return f"choose from {', '.join(map(str, option.values))}"
    return None
