"""`videoinfer check`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import replace
from rich.console import Console
from rich.tree import Tree

from ..errors import SettingsError
from ..util.options import option_words
from .common import PluginFlag, plain, reporting

if TYPE_CHECKING:
    from ..graph.ops.base import Op
    from ..models.loaded import LoadedModel


def check(
    script: Annotated[Path, typer.Argument(metavar="FILE.lua")],
    stream: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Show the graph of a source of this name."),
    ] = None,
    param: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Give the script this text in stream.params."),
    ] = None,
    plugin: PluginFlag = None,
) -> None:
    """Run a script, load its models on the CPU, and print its graph as a tree."""
    from ..devices.base import CpuDevice
    from ..graph.builder import Graph, nodes_for
    from ..graph.ops.infer import Infer
    from ..graph.plan import CompiledGraph, ExecutionPlan
    from ..models.loading import load_model

    with reporting(exit_status=2):
        params = _params(param or [])
        graph, cpu, models = Graph.from_lua(script, plugins=plugin or ()), CpuDevice(), {}
        for name in stream or ["stream"]:
            nodes = nodes_for(graph, name, params)
            for node in nodes:
                if isinstance(node, Infer) and node.model not in models:
                    on_cpu = replace(node.model.settings, device=None, engine="onnxruntime")
                    spec, streams = dataclasses.replace(node.model, settings=on_cpu), [cpu.stream()]
                    models[node.model] = load_model(spec, cpu, streams, "onnxruntime", 0)
            ExecutionPlan(CompiledGraph(nodes, models, {cpu.name: lambda request: None}))

            branches: dict[int | None, Tree] = {None: Tree(plain(name, "bold"))}
            for index, node in enumerate(nodes):
                model = models[node.model] if isinstance(node, Infer) else None
                label = plain(_summary(node, model)) + plain(f"  {node.origin}", "dim")
                branches[index] = branches[node.input].add(label)
            Console().print(branches[None])


def _params(flags: list[str]) -> dict[str, str]:
    params = {}
    for flag in flags:
        key, equals, value = flag.partition("=")
        if not key or not equals:
            raise SettingsError(f"--param takes KEY=VALUE, not {flag!r}")
        if key in params:
            raise SettingsError(f"--param {key} is given twice")
        params[key] = value
    return params


def _summary(node: Op[Any], model: LoadedModel | None) -> str:
    words = [node.verb]
    if model:
        height, width = model.description.sizes.largest
        words.append(f"{model.name} ({model.settings.task}, {width}x{height})")
    return " ".join(words + option_words(node.options))
