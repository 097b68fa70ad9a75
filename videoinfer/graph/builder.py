"""`Graph`: a function that builds each source's nodes, and the graphs that flags stand for."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ..errors import SettingsError
from ..models import settings
from ..sinks.clips import ClipSink
from ..sinks.crops import CropSink
from ..sinks.publish import PublishSink
from ..sinks.video import VideoSink
from ..sources.spec import Params
from ..stats import Drawing
from ..util.options import parse_options
from .branch import Branch, GraphBuilder
from .ops.base import ModelOp, Op
from .ops.drawn import TrackForDrawings, check_drawn_names
from .ops.index import Index
from .ops.infer import Frames, InferOptions
from .ops.output import op_for, options_for
from .ops.track import Track
from .pixelation import pixelated_labels


class Graph:
    """What to run on each source, such as `Graph(lambda stream: stream.infer("yolov8n.onnx"))`.

    Args:
        function: Called once for each source with its stream, so that each can differ.
    """

    def __init__(self, function: Callable[[Branch], object]) -> None:
        if not callable(function):
            raise SettingsError(f"a graph is made from a function of a stream, not {function!r}")
        self._function = function

    @classmethod
    def from_lua(cls, path: str | os.PathLike[str], *, plugins: Iterable[Any] = ()) -> Self:
        """Read a script now, and run its `graph(stream)` for each source later.

        Args:
            path: The script. Later changes to the file do not affect this graph.
            plugins: Heads and callbacks that the script may name, or Python files that hold them.
        """
        from .lua import LuaScript
        from .plugins import gather_plugins

        return cls(LuaScript(Path(path), gather_plugins(plugins)))


def nodes_for(
    graph: Graph, source_name: str, params: Params | None = None, drawings: Sequence[Drawing] = ()
) -> tuple[Op[Any], ...]:
    return build(graph, GraphBuilder(source_name, params, drawings))


def build(graph: Graph, builder: GraphBuilder) -> tuple[Op[Any], ...]:
    graph._function(Branch(builder))
    if not any(isinstance(node, ModelOp | Frames) for node in builder.nodes):
        name = builder.source_name
        raise SettingsError(f"the graph runs no model on {name}: call infer on the stream")
    check_drawn_names(builder.nodes, builder.drawings, builder.source_name)
    of_graph = pixelated_labels(builder.nodes)
    return tuple(
        replace(node, options=node.options.pixelating(of_graph, builder.pixelate))
        if node.verb == VideoSink.verb
        else node
        for node in builder.nodes
    )


def one_model_graph(model: settings.ModelSpec, *, every: int, track: bool) -> Graph:
    """What `--model` and `run(model=...)` stand for."""

    def function(stream: Branch) -> None:
        stream._builder.origin = lambda: model.file
        objects = stream.infer(model, every=every)
        if stream._builder.drawings:
            (objects.track() if track else objects._add(TrackForDrawings)).drawn()
        elif track:
            objects.track()

    return Graph(function)


def frames_graph(*, every: int) -> Graph:
    """What `run(model=None)` stands for."""
    node = Frames(None, "run", parse_options(InferOptions, {"every": every}, "run"))
    return Graph(lambda stream: stream._builder.nodes.append(node))


def with_outputs(
    graph: Graph,
    *,
    publish: Iterable[str] = (),
    video: bool = False,
    clips: bool = False,
    index: bool = False,
    pixelate: str | Iterable[str] | None = None,
) -> Graph:
    """What `--publish`, `--video`, `--clips`, `--index` and `--pixelate` stand for.

    A graph's own video file, crops, clips and index are used.
    """
    added = [
        op_for(PublishSink)(None, "--publish", PublishSink.parse({"url": url}, "--publish"))
        for url in publish
    ]
    labels = VideoSink.parse({"pixelate": pixelate}, "--pixelate").draw.pixelate
    if pixelate is not None and not labels:
        raise SettingsError("pixelate needs one or more labels, such as person")
    flag = "--pixelate" if labels else "--video"
    plain_video = op_for(VideoSink)(None, flag, VideoSink.parse({}, flag))
    of_events = [
        op_for(sink)(None, "--clips", sink.parse({}, "--clips"))
        for sink in ((CropSink, ClipSink) if clips else ())
    ]

    def function(stream: Branch) -> None:
        graph._function(stream)
        own = stream._builder.nodes
        stream._builder.pixelate += labels
        has_file = any(not options.url for options in options_for(VideoSink, own))
        if (video or labels) and not has_file:
            own.append(plain_video)
        verbs = {node.verb for node in own}
        own += [node for node in of_events if node.verb not in verbs]
        if index and Index.verb not in verbs:
            tracks = [place for place, node in enumerate(own) if isinstance(node, Track)]
            if not tracks:
                raise SettingsError("--index needs a graph that calls track, or index itself")
            own += [Index.create(place, "--index") for place in tracks]
        own += added

    return Graph(function)
