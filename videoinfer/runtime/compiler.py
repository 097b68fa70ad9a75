"""From a graph and its sources to compiled graphs: builds their nodes, and loads what they need."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..analytics.tracker import StreamTracker, TrackOptions
from ..graph.builder import Graph, nodes_for
from ..graph.ops.base import ModelOp, Op
from ..graph.ops.output import SinkOp
from ..graph.ops.rule import Rule
from ..graph.ops.track import Track
from ..graph.plan import CompiledGraph, ExecutionPlan, Models
from ..sinks.video import VideoSink
from ..sources.spec import SourceSpec
from .source import RuntimeContext

log = logging.getLogger(__name__)


def compile_graph(
    graph: Graph, revision: int, specs: Sequence[SourceSpec], kept: Models, context: RuntimeContext
) -> tuple[list[CompiledGraph], Models]:
    """One for each source, and all the models, which include those that are `kept`.

    Those are used even if their files have changed since they were loaded.
    """
    # Many files with one graph hold it once. A user's callback need not be hashable.
    numbers: dict[object, int] = {}
    distinct, chosen = list[tuple[Op[Any], ...]](), []
    for spec in specs:
        nodes = nodes_for(graph, spec.name, spec.params, spec.drawings)
        key = tuple((n.input, id(n.callback)) if isinstance(n, Rule) else n for n in nodes)
        chosen.append(numbers.setdefault(key, len(distinct)))
        if chosen[-1] == len(distinct):
            distinct.append(nodes)
    outputs = [node for nodes in distinct for node in nodes if isinstance(node, SinkOp)]
    for output in outputs:
        with output.naming_errors():
            output.sink.require(output.options, context.sinks)
    store, is_sampled = context.store, bool(context.config.sampling)
    wanted = (node.model for nodes in distinct for node in nodes if isinstance(node, ModelOp))
    missing = (spec for spec in wanted if spec not in kept)
    models = {**kept, **store.load(missing, kept, partial(_load_tracker, distinct))}
    compiled, maskless = [], set[str]()
    for nodes in distinct:
        own = {node.model: models[node.model] for node in nodes if isinstance(node, ModelOp)}
        compiled.append(CompiledGraph(nodes, own, store.submitters, revision, is_sampled))
        if VideoSink in ExecutionPlan(compiled[-1]).outputs:
            semantic = (model for model in own.values() if model.settings.task == "semantic")
            maskless |= {model.name for model in semantic if not model.settings.masks}
    for name in sorted(maskless):
        log.warning("%s is not drawn in videos unless its setting `masks` is true", name)
    if any(spec.is_live for spec in specs):
        store.warm_up(models.values())
    # Only now, so that a graph with a mistake connects to nothing.
    for output in outputs:
        output.sink.prepare(output.options, context.sinks)
    return [compiled[number] for number in chosen], models


def _load_tracker(graphs: Sequence[Sequence[Op[Any]]]) -> None:
    """A process's first one takes a second to load, or many to compile."""
    if any(isinstance(node, Track) for nodes in graphs for node in nodes):
        StreamTracker(TrackOptions())
