"""One script's runtime for one source: its limits, and the values that go in and out."""

import difflib
import logging
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

# 5.5, because a fixed hash seed makes `pairs`, and so a graph's order, the same in every run.
from lupa.lua55 import LuaError, LuaRuntime, lua_type  # type: ignore[import-untyped]

from ...errors import SettingsError
from ...util.options import unknown
from ...util.secret_params import without_secrets
from ...util.urls import hide_tokens
from ..ops import verbs
from .source import ScriptText, host_chunk, split_position

log = logging.getLogger(__name__)

MEMORY_BYTES = 64 * 2**20
_WITHHELD = frozenset(
    "_G collectgarbage coroutine debug dofile getmetatable io load loadfile os package pcall "
    "python rawequal rawget rawlen rawset require setmetatable warn xpcall".split()
)
_MISSING = re.compile(r"attempt to \w+ a nil value \((global|field|method) '(\w+)'\)")
_TEXT_AS_NUMBER = re.compile(r"attempt to compare (string with number|number with string)")
NEEDS_TONUMBER = "; text, such as a value of stream.params, needs tonumber(...)"
_LIBRARIES = ("math", "string", "table", "utf8")
# A table with this key stands for the result of an earlier call: a model or a branch.
REFERENCE_KEY = "\0result"
_TYPE_NAMES = {type(None): "nil", bool: "a boolean", int: "a number", float: "a number"}


@dataclass(frozen=True)
class Outcome:
    """The calls that a run recorded, as Lua tables, and `file:line: cause` if it then failed."""

    calls: list[Any]
    failure: str | None = None


def _no_attributes(*_: object) -> NoReturn:
    raise AttributeError("scripts cannot reach Python objects")


class Sandbox:
    """For one thread at a time. Nothing in Lua refers back to it, so it is freed when dropped.

    The memory limit holds only inside `run`: see Note [Lua records, Python replays].
    """

    def __init__(self, source: ScriptText) -> None:
        self.source = source
        self.is_silent = False
        # The source's, whose secrets a failure must not quote.
        self.params: Mapping[str, object] = {}
        self._lua = LuaRuntime(
            register_eval=False,
            register_builtins=False,
            attribute_filter=_no_attributes,
            max_memory=0,
            string_hash_seed=1,
        )
        self.collect_garbage: Callable[[], None] = self._lua.gccollect
        # Processor time, so that a busy or suspended machine fails no script.
        self.host = self._execute("sandbox.lua", time.thread_time, source.bytecode)
        self.host.reference_key = REFERENCE_KEY
        self._run, self._output = self.host.run, self.host.output
        for name in ("calls.lua", "order.lua", "random.lua"):
            self.load(name)

    def load(self, name: str, *arguments: Any) -> Any:
        """Run one of our own Lua files, which is given the host table first."""
        return self._execute(name, self.host, *arguments)

    def table(self, values: dict[Any, Any]) -> Any:
        return self._lua.table_from(values, recursive=True)

    def is_full(self) -> bool:
        """Whether the script holds on to more than its limit, which data from Python can cause."""
        if self._lua.get_memory_used() > MEMORY_BYTES:
            self.collect_garbage()
        return bool(self._lua.get_memory_used() > MEMORY_BYTES)

    def run(self, seconds: float, body: Any, function: Any, *tables: Any) -> Outcome:
        """Call `body(function, *tables)`, which is ours and calls that function of the script."""
        self._lua.set_max_memory(MEMORY_BYTES)
        try:
            ok, has_output = self._run(time.thread_time() + seconds, function, body, *tables)
        except LuaError:  # No memory was left even to begin.
            ok, has_output = False, False
        finally:
            self._lua.set_max_memory(0)
        calls = []
        if has_output:
            # Iterating keeps the GIL, where each lookup would let it go and wait for it.
            output = dict(self._output.items())
            calls = list(output["calls"].values())
            for printed in () if self.is_silent else output["printed"].values():
                log.info("%s:%s: %s", self.source.name, *printed.values())
        return Outcome(calls, None if ok else self._failure(seconds))

    def _execute(self, name: str, *arguments: Any) -> Any:
        return self._lua.execute(host_chunk(name), *arguments, mode="b")

    def _failure(self, seconds: float) -> str:
        report = dict(self.host.explain().items())
        line, cause = split_position(report.get("message", "not enough memory"), report["line"])
        if report.get("late"):
            cause = f"stopped after {seconds:g} s; is there an endless loop?"
        elif report.get("kind") == "name":
            word = report["word"]
            hint = self._hint("global", word) or f'; if it is text, write "{word}"'
            cause = f"unknown name {word!r}{hint}"
        elif "kind" in report:
            known = (name for table in report["known"].values() for name in _names(table))
            cause = unknown(report["kind"], report["word"], sorted(set(known)))
        elif cause == "not enough memory":
            cause = out_of_memory()
        elif cause == "<no error object>":
            cause = "error was called with no message"
        elif missing := _MISSING.match(cause):
            cause += self._hint(*missing.groups())
        elif _TEXT_AS_NUMBER.match(cause):
            cause += NEEDS_TONUMBER
        self.collect_garbage()
        return f"{self.source.name}:{max(line, 1)}: {without_secrets(cause, self.params)}"

    def _hint(self, kind: str, word: str) -> str:
        environment = dict(self.host.globals.items())
        if kind != "global":
            known = {name for library in _LIBRARIES for name in _names(environment.get(library))}
        elif word in _WITHHELD:
            return f"; {word} is not available to scripts"
        else:
            declared = re.findall(r"\blocal\s+(?:function\s+)?(\w+)", self.source.text)
            known = {*_names(environment), *declared, "stream"}
        near = difflib.get_close_matches(word, sorted(known - {word}), n=1, cutoff=0.75)
        return f"; did you mean {near[0]!r}?" if near else ""


def list_of(table: Any) -> list[Any]:
    """Of a Lua list that may have holes. Iterating keeps the GIL, which each lookup lets go."""
    entries = dict(table.items())
    return list(map(entries.get, range(1, max(entries, default=0) + 1)))


def out_of_memory() -> str:
    return f"the script needs more than its {MEMORY_BYTES >> 20} MiB of memory"


def _names(table: Any) -> Iterable[str]:
    try:
        return [key for key in table if isinstance(key, str)]
    except (TypeError, UnicodeDecodeError):  # A script may have put anything there.
        return []


class LuaProgram:
    """One source's copy of a script.

    Attributes:
        rules: The script's functions that are rules, in the order of their nodes.
    """

    def __init__(self, source: ScriptText) -> None:
        self.sandbox = sandbox = Sandbox(source)
        sandbox.load("graph.lua", sandbox.table(dict.fromkeys(verbs(), True)))
        self.rule_body = sandbox.load("rule.lua")
        sandbox.load("library.lua")
        self.rules: list[Any] = []

    def start(self, seconds: float) -> Outcome:
        host = self.sandbox.host
        return self.sandbox.run(seconds, host.start, host.top_level)

    def has_graph(self) -> bool:
        return bool(lua_type(self.sandbox.host.graph) == "function")

    def build(self, properties: dict[str, Any], seconds: float) -> Outcome:
        """Call `graph` with a stream that has these properties."""
        host, self.sandbox.params = self.sandbox.host, properties.get("params", {})
        try:
            table = self.sandbox.table(for_lua(properties))
        except OverflowError:
            raise SettingsError(
                f"{self.sandbox.source.name}: a number in the params of {properties['name']} is "
                "too large for Lua; give it as text"
            ) from None
        outcome = self.sandbox.run(seconds, host.build, host.graph, table)
        host.graph = None
        self.fetch_rules()
        return outcome

    def fetch_rules(self) -> None:
        self.rules = list_of(self.sandbox.host.rules)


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
    def from_lua(cls, table: Any) -> Self:
        fields = dict(table.items())
        arguments = list(map(from_lua, list_of(fields["arguments"])))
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
            shown = hide_tokens(repr(value))
            raise SettingsError(f"{shown:.80} needs a name, as in {{ name = value }}")
    return {name: _converted(name, value, convert) for name, value in dict(table).items()}


def _converted(name: str, value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, Function):
        raise SettingsError(f"{name} cannot be a function")
    if isinstance(value, list):
        return [_converted(name, item, convert) for item in value]
    if isinstance(value, dict):
        return {key: _converted(name, item, convert) for key, item in value.items()}
    return convert(value)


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
