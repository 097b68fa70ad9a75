"""The verb `infer`: checks that a model fits what it is called on, and chooses its steps."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ...models import settings
from ...models.loaded import LoadedModel
from ...models.tasks.text import TextTask
from ...models.tasks.vectors import EmbedTask
from ...util.options import parse_options
from ..batch import ObjectFilter
from ..track_cache import TrackAttributeCaches
from .base import DictState, ModelOp, Op, Planner, Roi, Target
from .infer_steps import (
    DiscardKeypoints,
    DiscardPredictions,
    Gather,
    GatherDepths,
    GatherKeypoints,
    GatherObjects,
    GatherPredictions,
    InferOptions,
    ResubmitUpsideDown,
    Submit,
    SubmitCrops,
    SubmitFrames,
    SubmitFramesOfObjects,
)

__all__ = ["Frames", "Infer", "InferOptions"]

_NOT_WITH_SAMPLING = (
    "every chooses frames by their number, so it cannot go with fps or keyframes, except on "
    "crops of tracked objects"
)

_KEEPS = {"classify": ("best", "vote"), "text": ("best", "vote"), "embed": ("vote",)}


@dataclass(frozen=True)
class Infer(ModelOp[InferOptions]):
    """Runs a model. Gives the objects that it finds, or else its input, now with an attribute."""

    verb = "infer"

    @classmethod
    def create(  # type: ignore[override]
        cls,
        input: int | None,
        origin: str,
        /,
        model: settings.ModelSpec | str | os.PathLike[str],
        **options: Any,
    ) -> Self:
        parsed = parse_options(InferOptions, options, f"{origin}: infer")
        return cls(input, origin, parsed, settings.model(model))

    def plan(self, planner: Planner, target: Target) -> Target:
        node, options, model = planner.node, self.options, planner.models[self.model]
        self._check_fit(target, model)
        adds_keypoints = isinstance(target, ObjectFilter) and _is_top_down(model)
        if model.task.finds_objects and not adds_keypoints:
            planner.distinguish((model.file, model.name, model.task.names))
        fingerprint = model.description.fingerprint
        identity = planner.identity, self.model, fingerprint, options.name, options.keep
        common = node, model, options, planner.submit[model.device.name]
        if isinstance(target, Roi):
            planner.selector.add(options.every, target.gate)
            planner.add_step(SubmitFrames(*common, target, planner.default_size), after=-1)
        else:
            if target.tracker is not None:
                planner.listed_trackers.add(target.tracker)
            step: Submit
            if model.settings.task == "depth":
                step = SubmitFramesOfObjects(*common, target)
            else:
                asked = planner.state("asked", identity, DictState).values
                step = SubmitCrops(*common, target, asked)
            # A rule may drop objects, which then need no crop.
            rules = [own for _, own, earlier in planner.placed if earlier.shares_state]
            planner.add_step(step, after=max([self.input or 0, *rules]))
            if isinstance(model.task, TextTask) and target.model.settings.task == "obb":
                planner.add_step(ResubmitUpsideDown(step))
        if adds_keypoints:
            return self._plan_keypoints(planner, self.objects(target), model)
        if not model.task.finds_objects:
            caches = planner.state("answers", identity, TrackAttributeCaches)
            return self._plan_attribute(planner, target, model, caches)
        planner.add_step(GatherObjects(node, model, options, target))
        name = model.name
        while name in planner.detectors.values():
            name += "'"
        planner.detectors[node] = name
        if not options.write:
            planner.unwritten.add(node)
        depth = 1 + (target.depth if isinstance(target, ObjectFilter) else 0)
        bounds = target.box if isinstance(target, Roi) else target.bounds
        return ObjectFilter(node, model, depth, target.gate, bounds)

    def _plan_keypoints(self, planner: Planner, target: ObjectFilter, model: LoadedModel) -> Target:
        others = planner.steps_of(GatherKeypoints).values()
        if self._clashes(target, [other for other in others if other.owner == target.node]):
            raise self.error(
                "two nodes give these objects keypoints, and an object has one set; choose each "
                "node's objects with where, and give both the same write"
            )
        planner.add_step(GatherKeypoints(planner.node, model, self.options, target))
        if not self.options.write:
            if target.model.settings.task == "pose":
                raise self.error(
                    f"write = false would also leave out the keypoints of {target.model.name}"
                )
            planner.add_step(DiscardKeypoints(target.node), after=sys.maxsize)
        return target

    def _clashes(self, target: Target, alike: Sequence[Gather]) -> bool:
        """Objects that conditions keep apart may well share a name, such as "colour"."""
        is_subset = isinstance(target, ObjectFilter) and (target.tests or target.labels is not None)
        return bool(alike) and not (is_subset and alike[0].options.write == self.options.write)

    def _plan_attribute(
        self, planner: Planner, target: Target, model: LoadedModel, caches: TrackAttributeCaches
    ) -> Target:
        name = self.options.name or model.name
        measures = isinstance(target, ObjectFilter) and model.settings.task == "depth"
        gather = GatherDepths if measures else GatherPredictions
        step = gather(planner.node, model, self.options, target, name, caches)
        others = planner.steps_of(GatherPredictions).values()
        if self._clashes(target, [other for other in others if other.attribute == step.attribute]):
            raise self.error(f"two nodes give the attribute {name!r}; set name")
        planner.add_step(step)
        if not self.options.write:
            planner.add_step(DiscardPredictions(step), after=sys.maxsize)
        if isinstance(target, ObjectFilter) and isinstance(model.task, EmbedTask):
            length, embedder = model.task.length, model.description.fingerprint
            return replace(target, embedding=name, embedding_length=length, embedder=embedder)
        return target

    def _check_fit(self, target: Target, model: LoadedModel) -> None:
        options, task = self.options, model.settings.task
        tracked = isinstance(target, ObjectFilter) and target.tracker is not None
        keeps = _KEEPS.get(task or "", ())
        if self.model.custom_head and not model.task.finds_objects:
            keeps = ("best", "vote")
        if isinstance(target, Roi) and target.tiles and not model.task.finds_objects:
            raise self.error(
                f"tiles need a model that finds objects, but the task of {model.name} is {task}"
            )
        if isinstance(target, Roi) and target.tiles and _is_top_down(model):
            raise self.error(f"{model.name} is top-down: run it on what a detector finds in tiles")
        if task == "depth" and options.pad:
            raise self.error("pad widens the crops of objects, and depth is read from the frame")
        if isinstance(target, Roi) and options.pad:
            raise self.error("pad widens the crops of objects, and this runs on the frame")
        if options.name and model.task.finds_objects:
            raise self.error(
                f"name is for attributes, but {model.name} finds objects; set the model's name"
            )
        keep = options.keep
        if keep != "latest" and not tracked:
            raise self.error(f"keep = {keep!r} needs tracked objects; call track first")
        if keep != "latest" and keep not in keeps:
            raise self.error(f"keep = {keep!r} does not suit {model.name}, whose task is {task}")

    def check(self, planner: Planner) -> None:
        if planner.is_sampled and self.options.every > 1:
            crops = planner.steps_of(SubmitCrops).get(planner.node)
            if not (crops and crops.by_track):
                raise self.error(_NOT_WITH_SAMPLING)


def _is_top_down(model: LoadedModel) -> bool:
    return model.settings.head in ("heatmap", "simcc")


class Frames(Op[InferOptions]):
    """Gives records for frames on which no model runs, for `run(model=None)`. It is no verb."""

    verb, schema = "frames", InferOptions

    def plan(self, planner: Planner, target: Target) -> Target:
        if planner.is_sampled and self.options.every > 1:
            raise self.error(_NOT_WITH_SAMPLING)
        planner.selector.add(self.options.every, None)
        return target
