"""Which worker gets which source: those that share models go together, and loads stay even."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain

from ...graph.builder import Graph, nodes_for
from ...graph.ops.base import ModelOp
from ...models.settings import ModelSpec
from ...runtime.model_names import ModelNames
from ...sources.spec import SourceSpec

# A source's model files, in the order of its graph.
ModelFiles = tuple[str, ...]
# How far above an even share a worker may go, if that saves another from loading the same models.
_SLACK = 1.125


def models_of(graph: Graph, source: SourceSpec) -> list[ModelSpec]:
    """It loads none. Raises SettingsError if the graph cannot be built for this source."""
    nodes = nodes_for(graph, source.name, source.params)
    return [node.model for node in nodes if isinstance(node, ModelOp)]


def files_of(models: Iterable[ModelSpec]) -> ModelFiles:
    return tuple(model.file for model in models)


def name_models(
    names: ModelNames, new: Iterable[Iterable[ModelSpec]], running: Iterable[Iterable[ModelSpec]]
) -> None:
    """For all workers at once, since a model's name depends on those that others load."""
    kept = dict.fromkeys(chain(*running))
    names.choose(dict.fromkeys(model for model in chain(*new) if model not in kept), kept)


def place_sources(
    sources: Mapping[str, ModelFiles], running: Sequence[Iterable[ModelFiles]]
) -> list[list[str]]:
    """For each worker, the names of the sources that it should add to those that it is `running`.

    Models of one architecture share batches. Their files are told by having about the same size.
    """
    architecture = cache(_rough_size)
    loads = [0] * len(running)
    held: list[set[object]] = [set() for _ in running]
    placed: list[list[str]] = [[] for _ in running]

    def traits(files: ModelFiles) -> list[object]:
        return [trait for file in files for trait in (file, architecture(file))]

    def give(worker: int, files: ModelFiles) -> None:
        loads[worker] += _weight(files)
        held[worker].update(traits(files))

    for worker, own in enumerate(running):
        for files in own:
            give(worker, files)
    share = (sum(loads) + sum(map(_weight, sources.values()))) / len(running)
    groups: dict[ModelFiles, list[str]] = {}
    for name, files in sources.items():
        groups.setdefault(files, []).append(name)
    for files in sorted(groups, key=lambda files: [(architecture(f), f) for f in files]):
        weight, workers = _weight(files), range(len(running))
        for left, name in zip(range(len(groups[files]), 0, -1), groups[files], strict=True):
            shared = [[trait in own for trait in traits(files)] for own in held]
            fitting = [w for w in workers if loads[w] + weight <= share]
            fitting = fitting or [w for w in workers if loads[w] == min(loads)]
            fitting += [
                w for w in workers if all(shared[w]) and loads[w] + left * weight <= share * _SLACK
            ]
            give(best := max(fitting, key=lambda w: (shared[w], -loads[w])), files)
            placed[best].append(name)
    return placed


def _weight(files: ModelFiles) -> int:
    """Reading and writing a frame cost a process about as much as one of its models does."""
    return 1 + len(files)


def _rough_size(file: str) -> int:
    """In steps of about 1%. A model that is named, and not a file, has none."""
    try:
        return round(100 * math.log1p(os.stat(file).st_size))  # noqa: PTH116
    except OSError:
        return 0
