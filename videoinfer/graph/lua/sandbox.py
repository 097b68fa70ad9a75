"""One script's runtime for one source, with its limits."""

from __future__ import annotations

import difflib
import logging
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

# 5.5, because a fixed hash seed makes `pairs`, and so a graph's order, the same in every run.
from lupa.lua55 import LuaError, LuaRuntime, lua_type  # type: ignore[import-untyped]

from ...errors import SettingsError
from ...util.options import unknown
from ..ops import verbs
from .source import ScriptText, host_chunk, split_position
from .values import REFERENCE_KEY, for_lua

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
        self._lua = LuaRuntime(
            register_eval=False,
            register_builtins=False,
            attribute_filter=_no_attributes,
            max_memory=0,
            string_hash_seed=1,
        )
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
            self._lua.gccollect()
        return bool(self._lua.get_memory_used() > MEMORY_BYTES)

    def collect_garbage(self) -> None:
        self._lua.gccollect()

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
            cause = self._unknown_name(report["word"])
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
        self._lua.gccollect()
        return f"{self.source.name}:{max(line, 1)}: {cause}"

    def _unknown_name(self, word: str) -> str:
        hint = self._hint("global", word) or f'; if it is text, write "{word}"'
        return f"unknown name {word!r}{hint}"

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
        host = self.sandbox.host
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
        rules = dict(self.sandbox.host.rules.items())
        self.rules = [rules[position] for position in range(1, len(rules) + 1)]
