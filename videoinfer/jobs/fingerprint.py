"""What a file's results depend on, as one word.

It is stored, so it must stay the same in later versions: it covers what the user has said, and
leaves out defaults, so that a new option changes nothing.
"""

from __future__ import annotations

import hashlib
import inspect
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from ..errors import VideoInferError
from ..graph import nodes
from ..runtime.blueprint import CompiledGraph
from ..runtime.core import PipelineCore
from ..sources.spec import Params, SourceSpec
from ..util.options import as_shown, not_default

# These change how fast results come, and the results by rounding at most.
_SPEED_SETTINGS = (
    "device engine batch_size batch_timeout_seconds precision compile check_engine".split()
)


class Fingerprints:
    """`settings` are those of the job that bear on every source."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = {key: value for key, value in settings.items() if value}
        self._graphs = WeakKeyDictionary[CompiledGraph, str]()
        self._code: dict[object, str] = {}

    def of(self, blueprint: CompiledGraph, params: Params) -> str:
        if blueprint not in self._graphs:
            described = [self._node(node, blueprint) for node in blueprint.nodes]
            self._graphs[blueprint] = _digest([described, self._settings])
        graph = self._graphs[blueprint]
        # Rules can read params, and records can hold them. Others' show in the nodes.
        uses_params = blueprint.script_memory or self._settings.get("with_params")
        return _digest([graph, dict(params)]) if uses_params and params else graph

    def if_buildable(self, scheduler: PipelineCore, source: SourceSpec) -> str | None:
        try:
            [blueprint] = scheduler.blueprints([source])
        except VideoInferError:
            return None
        return self.of(blueprint, source.params)

    def _node(self, node: nodes.Node, blueprint: CompiledGraph) -> dict[str, Any]:
        described: dict[str, Any] = {"verb": type(node).__name__.lower(), "input": node.input}
        if options := getattr(node, "options", None):
            described["options"] = as_shown(options)
        if isinstance(node, nodes.Infer):
            model = blueprint.models[node.model].description
            settings = {
                k: v for k, v in not_default(model.given).items() if k not in _SPEED_SETTINGS
            }
            described["model"] = [model.digest, settings]
            if node.model.custom_head:
                described["head"] = self._plugin(node.model.custom_head)
        elif isinstance(node, nodes.Rule):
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
