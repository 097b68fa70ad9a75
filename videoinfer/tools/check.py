"""Checks a script, and a list of sources, with no GPU and without connecting to anything."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..devices.base import CpuDevice
from ..errors import SourceError, VideoInferError, describe_error
from ..graph.builder import Graph, nodes_for
from ..graph.ops.base import ModelOp, Op
from ..graph.plan import CompiledGraph, ExecutionPlan
from ..models.loaded import LoadedModel
from ..models.loading import load_model
from ..models.settings import ModelSpec
from ..sources.discovery import find_sources
from ..sources.names import printable
from ..sources.source_list import SourceList
from ..sources.spec import Params
from ..util.urls import hide_logins, redact


class GraphChecker:
    """Builds and plans a graph for any source, and loads each of its models once, on the CPU."""

    def __init__(self, graph: Graph) -> None:
        self.models: dict[ModelSpec, LoadedModel] = {}
        self._graph, self._cpu = graph, CpuDevice()
        self._failures: dict[ModelSpec, VideoInferError] = {}

    def nodes(self, name: str, params: Params) -> tuple[Op[Any], ...]:
        """Raises what a run would for this source."""
        nodes = nodes_for(self._graph, name, params)
        for node in nodes:
            if isinstance(node, ModelOp) and node.model not in self.models:
                self._load(node.model)
        ExecutionPlan(CompiledGraph(nodes, self.models, {self._cpu.name: lambda request: None}))
        return nodes

    def _load(self, model: ModelSpec) -> None:
        if model in self._failures:
            raise self._failures[model].with_traceback(None)
        on_cpu = replace(model.settings, device=None, engine="onnxruntime")
        spec, cpu = dataclasses.replace(model, settings=on_cpu), self._cpu
        try:
            self.models[model] = load_model(spec, cpu, [cpu.stream()], "onnxruntime", 0)
        except VideoInferError as error:
            self._failures[model] = error
            raise


def list_faults(table: SourceList, checker: GraphChecker | None) -> dict[int, str]:
    """By line and in their order, the first thing that is wrong with each row that is not fit."""
    faults = table.faults | table.repeats()
    for row in table.rows:
        if isinstance(row.location, Path) and (fault := _file_fault(row.location)):
            faults.setdefault(row.line, fault)
    if checker and (rows := [row for row in table.rows if row.line not in faults]):
        sources = find_sources(rows).sources
        lines = table.lines_of(sources)
        for source in (source for source in sources if lines[source.name] not in faults):
            try:
                checker.nodes(source.name, source.params)
            except VideoInferError as error:
                faults[lines[source.name]] = hide_logins(redact(describe_error(error)))
    return dict(sorted(faults.items()))


def _file_fault(path: Path) -> str | None:
    # It may be a camera's URL that has lost its start.
    shown = "" if {"=", "@", "?"} & set(str(path)) else f": {printable(str(path))}"
    if not os.path.exists(path):  # noqa: PTH110
        return f"no such file or folder, and no URL such as rtsp://host/path{shown}"
    if not os.access(path, os.R_OK):
        return f"no permission to read it{shown}"
    if os.path.isfile(path) and not path.stat().st_size:
        return f"the file is empty{shown}"
    try:
        find_sources([path])
    except SourceError:
        return f"the folder has no video or image{shown}"
    return None
