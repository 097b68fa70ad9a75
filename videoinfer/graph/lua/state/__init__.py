"""Saves what one source's Lua rules remember, as a heap snapshot. save.lua has its form."""

from typing import Any

import msgspec
from lupa.lua55 import LuaError  # type: ignore[import-untyped]

from ....errors import UnreadableState, UnsavableState
from ....util.saved_state import damaged, unwrap, wrap
from ...ops.rule import RuleError
from ..sandbox import LuaProgram, list_of
from ..source import ScriptText, split_position

# The same work has been done once within its limit, and must not now miss that by chance.
REBUILD_SECONDS = 20.0
# Lua collects as it allocates, so a quiet rule would long hold what a large save leaves behind.
_MANY_VALUES = 10_000


class _Saved(msgspec.Struct):
    """Without items, no rule had run."""

    fingerprint: str
    items: list[int | str] = []
    values: list[bool | int | float | str | None] = []


class LuaMemory:
    """A RuleMemory. A source that waits has no runtime: running the script again gives the same."""

    __slots__ = ("_is_released", "_program", "_properties", "_save", "_source", "fingerprint")

    def __init__(self, source: ScriptText, properties: dict[str, Any]) -> None:
        self.fingerprint = source.fingerprint
        self._source = source
        self._properties = properties
        self._program: LuaProgram | None = None
        self._save: Any = None
        self._is_released = False

    def keep_if_unrepeatable(self, program: LuaProgram) -> None:
        """A build that followed addresses may, if repeated, give each node another one's rule."""
        if program.sandbox.host.followed_addresses:
            self._program = program

    def program(self) -> LuaProgram:
        if self._program is None:
            program = LuaProgram(self._source)
            program.sandbox.is_silent = True
            failure = program.start(REBUILD_SECONDS).failure
            if failure := failure or program.build(self._properties, REBUILD_SECONDS).failure:
                raise RuleError(failure)
            program.sandbox.is_silent = False
            self._program, self._is_released = program, False
        return self._program

    def save(self) -> bytes:
        if self._is_released:
            raise UnsavableState(f"{self._source.name}: the rules' state has been released")
        if self._program is None:
            return wrap("Lua", _Saved(self.fingerprint))
        if self._save is None:
            self._save = self._program.sandbox.load("state/save.lua")
        try:
            items, values = self._save()
        except LuaError as error:
            raise UnsavableState(f"{self._source.name}: {_cause(error)}") from None
        saved = _Saved(self.fingerprint, list_of(items), list_of(values))
        del items, values
        if len(saved.values) > _MANY_VALUES:
            self._program.sandbox.collect_garbage()
        return wrap("Lua", saved)

    def restore(self, saved: bytes) -> None:
        try:
            state = unwrap("Lua", saved, _Saved)
            if state.fingerprint != self.fingerprint:
                raise UnreadableState("the saved state is that of a different script")
            if state.items:
                self._load(state)
        except UnreadableState as error:
            raise UnreadableState(f"{self._source.name}: {error}") from None
        self._is_released = False

    def release(self) -> None:
        self._program, self._save, self._is_released = None, None, True

    def _load(self, state: _Saved) -> None:
        program = self.program()
        sandbox = program.sandbox
        details = zip(state.items[::4], state.items[1::4], strict=False)
        numbers = {detail for kind, detail in details if kind == "function"}
        makers = {n: self._source.maker(n) for n in self._source.chunk.functions if n in numbers}
        parts = {"items": state.items, "values": state.values, "makers": makers}
        try:
            sandbox.load("state/restore.lua", sandbox.table(parts))
        except (LuaError, OverflowError) as error:
            self._program = self._save = None
            raise damaged(_cause(error)) from None
        program.fetch_rules()
        sandbox.collect_garbage()


def _cause(error: Exception) -> str:
    return split_position(str(error).partition("\n")[0], 0)[1]
