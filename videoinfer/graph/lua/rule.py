"""A Lua function as a rule's callback."""

from dataclasses import dataclass, fields
from typing import Any

from ...depth_map import DepthMap
from ...errors import SettingsError
from ..ops.rule import RuleError, RuleFrame, RuleObject
from .sandbox import Call, Reference, for_lua, keywords, out_of_memory, type_name
from .state import LuaMemory

RULE_SECONDS = 0.25
# Too large to copy for every frame.
_LEFT_OUT = ("tensors", "masks")
_NOT_COPIED = ("attributes", "tags", "dropped")
_OBJECT_FIELDS = [field.name for field in fields(RuleObject) if field.name not in _NOT_COPIED]


@dataclass(slots=True, eq=False)
class LuaRule:
    """Any thread may call it, but only one at a time may call any of a source's rules."""

    memory: LuaMemory
    _index: int
    _origin: str

    def __repr__(self) -> str:
        return f"<Lua function at {self._origin}>"

    def __call__(self, frame: RuleFrame) -> None:
        program = self.memory.program()
        sandbox = program.sandbox
        if sandbox.is_full():
            raise RuleError(f"{self._origin}: {out_of_memory()}")
        try:
            table = sandbox.table(_frame_fields(frame))
        except (OverflowError, UnicodeError) as error:
            raise RuleError(f"{self._origin}: Lua cannot hold this frame: {error}") from None
        outcome = sandbox.run(RULE_SECONDS, program.rule_body, program.rules[self._index], table)
        if outcome.failure:
            raise RuleError(outcome.failure)
        for call in map(Call.from_lua, outcome.calls):
            try:
                _apply(call, frame)
            except SettingsError as error:
                raise RuleError(f"{sandbox.source.name}:{call.line}: {error}") from None


def _apply(call: Call, frame: RuleFrame) -> None:
    arguments = call.arguments
    target = frame.objects[call.target - 1] if call.target else frame
    match target, call.name, arguments:
        case RuleObject(), "drop", []:
            target.drop()
        case _, "tag", [str(), str()] | [str(), str(), int() | float()]:
            target.tag(*arguments)
        case _, "emit", [str() as kind, *rest] if len(rest) <= 1:
            frame.emit(kind, **keywords(rest[0] if rest else None, _event_value))
        case _:
            usage = {"tag": '"name", "label"[, score]', "emit": '"type"[, { name = value }]'}
            given = ", ".join(map(type_name, arguments)) or "nothing"
            raise SettingsError(f"expected {call.name}({usage.get(call.name, '')}), got {given}")


def _event_value(value: Any) -> Any:
    if isinstance(value, Reference):
        raise SettingsError(f"an event cannot hold {type_name(value)}")
    return value


def _frame_fields(frame: RuleFrame) -> dict[str, Any]:
    return {
        "source": for_lua(frame.source),
        "frame": int(frame.frame),
        "time": float(frame.time),
        "width": int(frame.width),
        "height": int(frame.height),
        "objects": [_object_fields(found) for found in frame.objects],
        "attributes": _predictions(frame.attributes),
        "segmentation": _predictions(frame.segmentation),
        "events": for_lua(frame.events),
    }


def _object_fields(found: RuleObject) -> dict[str, Any]:
    values = {name: for_lua(getattr(found, name)) for name in _OBJECT_FIELDS}
    return values | {"attributes": _predictions(found.attributes)}


def _predictions(predictions: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {
        name: {
            key: for_lua(value)
            for key, value in prediction.items()
            if key not in _LEFT_OUT and not isinstance(value, DepthMap)
        }
        for name, prediction in predictions.items()
    }
