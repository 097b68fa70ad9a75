"""Mistakes in a graph that show only once its models are loaded."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..errors import SettingsError
from ..graph import nodes
from ..graph.video_options import VideoOptions
from ..models.loaded import LoadedModel
from ..util.options import unknown
from .blueprint import CompiledGraph
from .steps.asking import SubmitCrops
from .steps.targets import ObjectFilter, Roi


def check_infer(node: nodes.Infer, target: Roi | ObjectFilter, model: LoadedModel) -> None:
    options, task, problem = node.options, model.settings.task, None
    tracked = isinstance(target, ObjectFilter) and target.tracker is not None
    keeps = {"classify": ("best", "vote"), "embed": ("vote",)}.get(task or "", ())
    if node.model.custom_head and not model.task.finds_objects:
        keeps = ("best", "vote")
    if isinstance(target, Roi) and target.tiles and not model.task.finds_objects:
        problem = f"tiles need a model that finds objects, but the task of {model.name} is {task}"
    elif isinstance(target, Roi) and options.pad:
        problem = "pad widens the crops of objects, and this runs on the frame"
    elif options.name and model.task.finds_objects:
        problem = f"name is for attributes, but {model.name} finds objects; set the model's name"
    elif options.keep != "latest" and not tracked:
        problem = f"keep = {options.keep!r} needs tracked objects; call track first"
    elif options.keep != "latest" and options.keep not in keeps:
        problem = f"keep = {options.keep!r} does not suit {model.name}, whose task is {task}"
    if problem:
        raise SettingsError(f"{node.origin}: {problem}")


def check_sampled(blueprint: CompiledGraph, steps: Sequence[object]) -> None:
    """Frames that are chosen by time seldom have the numbers that `every` waits for."""
    by_track = {step.node for step in steps if isinstance(step, SubmitCrops) and step.by_track}
    for index, node in enumerate(blueprint.nodes):
        by_number = isinstance(node, nodes.Infer | nodes.Frames) and node.options.every > 1
        if by_number and index not in by_track:
            raise SettingsError(
                f"{node.origin}: every chooses frames by their number, so it cannot go with fps "
                "or keyframes, except on tracked objects"
            )


def outputs_of(
    blueprint: CompiledGraph, steps: Sequence[object]
) -> tuple[list[VideoOptions], nodes.CropsOptions | None]:
    """The options of its videos, and of its crops."""
    videos: dict[str | None, VideoOptions] = {}
    crops, has_snapshots = None, False
    for node in blueprint.nodes:
        if isinstance(node, nodes.Crops):
            if crops:
                raise SettingsError(f"{node.origin}: a graph has one crops, for all of its events")
            crops = node.options
        elif isinstance(node, nodes.Snapshots):
            if has_snapshots:
                raise SettingsError(f"{node.origin}: a graph has one snapshots")
            has_snapshots = True
        elif isinstance(node, nodes.Video):
            if node.options.url in videos:
                raise SettingsError(
                    f"{node.origin}: a source has one video file, and one video for each url"
                )
            videos[node.options.url] = node.options
    # A wrong label is reported where it was written, and not at a video that inherits it.
    drawn = (node for node in blueprint.nodes if isinstance(node, nodes.Video))
    for node in sorted(drawn, key=lambda node: node.options.inherits):
        _check_pixelate(node, blueprint, steps)
    return list(videos.values()), crops


def finders_of(blueprint: CompiledGraph, labels: Sequence[str]) -> dict[int, int]:
    """The nodes that find any of these labels, each with the frames between its turns."""
    finders, intervals = {}, dict[int | None, int]({None: 1})
    for index, node in enumerate(blueprint.nodes if labels else ()):
        intervals[index] = intervals[node.input]
        if isinstance(node, nodes.Infer) and blueprint.models[node.model].task.finds_objects:
            intervals[index] = math.lcm(intervals[index], node.options.every)
            if set(labels) & set(_kept_labels(blueprint.models[node.model])):
                finders[index] = intervals[index]
    return finders


def _kept_labels(model: LoadedModel) -> Sequence[str]:
    return (model.settings.labels or model.task.names) if model.task.finds_objects else ()


def _check_pixelate(node: nodes.Video, blueprint: CompiledGraph, steps: Sequence[object]) -> None:
    finders = [model for model in blueprint.models.values() if model.task.finds_objects]
    by_track = [step.model for step in steps if isinstance(step, SubmitCrops) and step.by_track]
    known = dict.fromkeys(label for model in finders for label in model.task.names)
    for label in node.options.draw.pixelate:
        if label not in known:
            raise SettingsError(f"{node.origin}: {unknown('label', label, known)}")
        if not any(label in _kept_labels(model) for model in finders):
            raise SettingsError(
                f"{node.origin}: {label!r} cannot be pixelated, since the model's `labels` "
                "leave it out"
            )
        if any(label in _kept_labels(model) for model in by_track):
            raise SettingsError(
                f"{node.origin}: {label!r} cannot be pixelated, since it is sought in each track "
                "on some frames only; give that infer every = 1"
            )
