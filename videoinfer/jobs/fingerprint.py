"""What a file's results depend on, as one word.

It is stored, so it must stay the same in later versions: it covers what the user has said, and
leaves out defaults, so that a new option changes nothing.
"""

import hashlib
import inspect
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from ..config import RunConfig
from ..graph.ops.base import ModelOp, Op, deciding_settings
from ..graph.ops.rule import Rule
from ..graph.plan import CompiledGraph
from ..sources.spec import Params
from ..util.options import as_shown
from ..util.timezones import DEFAULT_TIMEZONE


class Fingerprints:
    """Gives the fingerprints of one job's sources."""

    def __init__(self, config: RunConfig) -> None:
        sampling = config.sampling and (config.sampling.fps or "keyframes")
        settings = {
            "untagged": config.untagged_matrix,
            "with_params": config.write_params,
            "sampling": sampling,
            "rate": config.rate,
            "clock": config.clock,
            "timezone": config.clock and config.timezone != DEFAULT_TIMEZONE and config.timezone,
            "join": config.join,
        }
        self._settings = {key: value for key, value in settings.items() if value}
        self._graphs = WeakKeyDictionary[CompiledGraph, str]()
        self._code: dict[object, str] = {}

    def of(self, compiled: CompiledGraph, params: Params) -> str:
        if compiled not in self._graphs:
            described = [self._node(node, compiled) for node in compiled.deciding_nodes]
            self._graphs[compiled] = _digest([described, self._settings])
        graph = self._graphs[compiled]
        # Rules can read params, and records can hold them. Others' show in the nodes.
        uses_params = compiled.script_memory or self._settings.get("with_params")
        return _digest([graph, dict(params)]) if uses_params and params else graph

    def _node(self, node: Op[Any], compiled: CompiledGraph) -> dict[str, Any]:
        described: dict[str, Any] = {"verb": node.verb, "input": node.input}
        if node.options is not None:
            described["options"] = as_shown(node.options)
        if isinstance(node, ModelOp):
            model = compiled.models[node.model].description
            described["model"] = [model.digest, deciding_settings(model.given)]
            if model.exported:
                described["exported"] = model.exported
            if node.model.custom_head:
                described["head"] = self._plugin(node.model.custom_head)
        elif isinstance(node, Rule):
            memory = getattr(node.callback, "memory", None)
            described["rule"] = memory.fingerprint if memory else self._plugin(node.callback)
        return described

    def _plugin(self, plugin: Any) -> list[str]:
        """Its name and the text of its file."""
        module = inspect.getmodule(plugin)
        if module not in self._code:
            file = getattr(module, "__file__", None)
            lines = Path(file).read_bytes().splitlines() if file else []
            self._code[module] = _digest(lines)
        return [getattr(plugin, "__qualname__", type(plugin).__qualname__), self._code[module]]


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(value, order="sorted")).hexdigest()[:24]
