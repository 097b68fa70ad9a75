"""The graph that a command's flags describe. Workers make it too, and need nothing of `cli`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import SettingsError

if TYPE_CHECKING:
    from ..graph.builder import Graph


def chosen_graph(flags: Mapping[str, Any]) -> Graph:
    from ..graph.builder import Graph, one_model_graph, with_outputs
    from ..models import hub, settings

    model, plugin, track, every = flags["model"], flags["plugin"], flags["track"], flags["every"]
    publish, pixelate = flags["publish"] or (), _split(flags["pixelate"])
    video, clips, index = flags["video"], flags["clips"], flags["index"]
    add_outputs = partial(
        with_outputs, publish=publish, video=video, clips=clips, index=index, pixelate=pixelate
    )
    if graph := flags["graph"]:
        given = {
            "--model": model is not None,
            "--track": track,
            "--every": every != 1,
            "--confidence": flags["confidence"] is not None,
            "--labels": flags["labels"] is not None,
            "--skip-engine-check": flags["skip_engine_check"],
        }
        if clashes := [flag for flag, is_given in given.items() if is_given]:
            raise SettingsError(
                f"{', '.join(clashes)} cannot go with --graph: say it in the script"
            )
        return add_outputs(Graph.from_lua(graph, plugins=plugin or ()))
    if plugin:
        raise SettingsError("--plugin gives names to a script, so it needs --graph")
    spec = settings.model(
        hub.DEFAULT_MODEL if model is None else model,
        confidence=flags["confidence"],
        labels=_split(flags["labels"]),
        check_engine=False if flags["skip_engine_check"] else None,
    )
    return add_outputs(one_model_graph(spec, every=every, track=track or index))


def _split(labels: str | None) -> list[str] | None:
    return None if labels is None else [x.strip() for x in labels.split(",") if x.strip()]
