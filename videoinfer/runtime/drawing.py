"""From a graph and sources to blueprints: builds each source's nodes, and loads what they need."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from ..graph.builder import Graph, nodes_for
from ..graph.nodes import Infer, Node, Publish, Rule
from ..models.loaded import LoadedModel
from ..models.settings import ModelSpec
from ..overlay.shapes import tables
from ..sinks.publishing import Publishers
from ..sources.spec import SourceSpec
from .blueprint import CompiledGraph
from .checks import check_sampled
from .plan import ExecutionPlan
from .store import ModelStore
from .studio import Studio

log = logging.getLogger(__name__)

Models = dict[ModelSpec, LoadedModel]


def draw(
    graph: Graph,
    revision: int,
    sources: Sequence[SourceSpec],
    store: ModelStore,
    publishers: Publishers,
    studio: Studio,
    kept: Models,
    *,
    sampled: bool,
) -> tuple[list[CompiledGraph], Models]:
    """`kept` models are used even if their files have changed since they were loaded."""
    # Many files with one graph hold it once. A user's callback need not be hashable.
    numbers: dict[object, int] = {}
    distinct, chosen = list[tuple[Node, ...]](), []
    for source in sources:
        nodes = nodes_for(graph, source.name, source.params)
        key = tuple((n.input, id(n.callback)) if isinstance(n, Rule) else n for n in nodes)
        chosen.append(numbers.setdefault(key, len(distinct)))
        if chosen[-1] == len(distinct):
            studio.check(nodes)
            distinct.append(nodes)
    specs = (node.model for nodes in distinct for node in nodes if isinstance(node, Infer))
    models = kept | store.load((spec for spec in specs if spec not in kept), kept)
    batchers = {name: pool.batcher for name, pool in store.pools.items()}
    blueprints = [
        CompiledGraph(
            without_publishing(nodes),
            {node.model: models[node.model] for node in nodes if isinstance(node, Infer)},
            batchers,
            revision,
        )
        for nodes in distinct
    ]
    maskless: set[str] = set()
    for blueprint in blueprints:
        plan = ExecutionPlan(blueprint)
        if sampled:
            check_sampled(blueprint, plan.steps)
        if plan.videos:
            # The first time, this compiles for seconds, which no frame should wait for.
            tables()
            maskless |= {
                model.name
                for model in blueprint.models.values()
                if model.settings.task == "semantic" and not model.settings.masks
            }
    for name in sorted(maskless):
        log.warning("%s is not drawn in videos unless its setting `masks` is true", name)
    if any(source.is_live for source in sources):
        store.warm_up(models.values())
    # Only now, so that a graph with a mistake connects to nothing.
    for number, nodes in enumerate(distinct):
        if wanted := dict.fromkeys(node.options for node in nodes if isinstance(node, Publish)):
            opened = tuple(map(publishers.open, wanted))
            blueprints[number] = replace(blueprints[number], publishers=opened)
    return [blueprints[number] for number in chosen], models


def without_publishing(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """The nodes that decide the results. No node has a `publish` as its input."""
    kept = [index for index, node in enumerate(nodes) if not isinstance(node, Publish)]
    if len(kept) == len(nodes):
        return nodes
    places: dict[int | None, int | None] = {None: None} | {old: new for new, old in enumerate(kept)}
    return tuple(replace(nodes[index], input=places[nodes[index].input]) for index in kept)
