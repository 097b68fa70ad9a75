"""A script in a runtime of its own, from its top level to its rules."""

from __future__ import annotations

from typing import Any

from lupa.lua55 import lua_type  # type: ignore[import-untyped]

from ...errors import SettingsError
from ..ops import verbs
from .sandbox import Outcome, Sandbox
from .source import ScriptText
from .values import for_lua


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
