"""The verbs that are sinks, such as `video`. Each has its file in the package `sinks`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

from ...analytics.counting import EVENT_TYPES
from ...errors import SettingsError
from ...sinks.base import Options, SourceSink
from ...sinks.crops import CropSink
from ...util.options import unknown
from .base import Op, Planner, Target


class SinkOp(Op[Any]):
    """Sends the source's finished records to a sink, wherever in the graph it stands."""

    sink: ClassVar[type[SourceSink[Any]]]
    is_leaf = True

    @classmethod
    def create(cls, input: int | None, origin: str, /, **options: Any) -> Self:
        return cls(input, origin, cls.sink.parse(options, f"{origin}: {cls.verb}"))

    def plan(self, planner: Planner, target: Target) -> Target:
        earlier = planner.outputs.setdefault(self.sink, [])
        with self.naming_errors():
            self.sink.check(self.options, earlier)
        earlier.append(self.options)
        return target

    def check(self, planner: Planner) -> None:
        # A mistyped type would give no alert, and no sign of it. Crops are no alert, and may be
        # asked for of all sources where only some have the rule that emits the type.
        if planner.has_own_events or self.sink is CropSink:
            return
        for kind in getattr(self.options, "events", None) or ():
            if kind not in EVENT_TYPES:
                raise self.error(unknown("event type", kind, EVENT_TYPES))

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except SettingsError as error:
            raise self.error(str(error)) from None


_OPS: dict[type[SourceSink[Any]], type[SinkOp]] = {}


def op_for(sink: type[SourceSink[Any]]) -> type[SinkOp]:
    if sink not in _OPS:
        _OPS[sink] = type(sink.__name__, (SinkOp,), {"verb": sink.verb, "sink": sink})
    return _OPS[sink]


def options_for(sink: type[SourceSink[Options]], nodes: Iterable[Op[Any]]) -> list[Options]:
    return [node.options for node in nodes if node.verb == sink.verb]
