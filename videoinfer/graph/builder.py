"""The verbs from which Python and Lua build graphs. docs/lua.md describes their options."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ..analytics.figures import LineOptions, ZoneOptions
from ..analytics.motion import MotionOptions
from ..analytics.track_options import TrackOptions
from ..errors import SettingsError
from ..models import settings
from ..sinks.publishing.options import publish_options
from ..sources.spec import Params
from ..util.options import parse_options
from . import nodes
from .rules import RuleFrame
from .video_options import video_options

MAX_NODES = 1000


class GraphBuilder:
    """One source's nodes so far.

    Attributes:
        origin: Tells where the verb now being called was written.
        pixelate: The labels of `--pixelate`.
    """

    def __init__(self, source_name: str, params: Params | None = None) -> None:
        self.source_name = source_name
        self.params = params or {}
        self.nodes: list[nodes.Node] = []
        self.origin: Callable[[], str] = _python_caller
        self.pixelate: tuple[str, ...] = ()


def _python_caller() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "graph"


class Branch:
    """A stream, a part of its frames, or objects in them. Each verb adds a node to the graph.

    Which verbs fit depends on what the models find, so that is checked when they are loaded.
    """

    def __init__(self, draft: GraphBuilder, node: int | None = None) -> None:
        self._draft = draft
        self._node = node

    @property
    def name(self) -> str:
        """The source's name."""
        return self._draft.source_name

    @property
    def params(self) -> Params:
        """What came with the source, such as the further columns of its row in a list."""
        return dict(self._draft.params)

    def infer(self, model: settings.ModelSpec | str | os.PathLike[str], **options: Any) -> Branch:
        """Run a model. Gives the objects that it finds, or else this, now with an attribute."""
        parsed = parse_options(nodes.InferOptions, options, self._origin("infer"))
        return self._add(nodes.Infer, settings.model(model), parsed)

    def region(self, **options: Any) -> Branch:
        """A fixed part of the frame."""
        parsed = parse_options(nodes.RegionOptions, options, self._origin("region"))
        return self._add(nodes.Region, parsed)

    def tiles(self, **options: Any) -> Branch:
        """A grid of overlapping parts, whose objects are merged."""
        parsed = parse_options(nodes.TilesOptions, options, self._origin("tiles"))
        return self._add(nodes.Tiles, parsed)

    def motion(self, **options: Any) -> Branch:
        """The same frames, less those in which nothing here has moved."""
        parsed = parse_options(MotionOptions, options, self._origin("motion"))
        return self._add(nodes.Motion, parsed)

    def where(self, **options: Any) -> Branch:
        """The objects that the next verb sees. The others stay in the results."""
        if isinstance(options.get("label"), str):
            options["label"] = [options["label"]]
        parsed = parse_options(nodes.WhereOptions, options, self._origin("where"))
        return self._add(nodes.Where, parsed)

    def track(self, **options: Any) -> Branch:
        """Give the objects ids that last from frame to frame."""
        return self._add(nodes.Track, parse_options(TrackOptions, options, self._origin("track")))

    def zone(self, **options: Any) -> Branch:
        """Count the objects in a polygon, and tell when tracks enter and leave it."""
        return self._add(nodes.Zone, parse_options(ZoneOptions, options, self._origin("zone")))

    def line(self, **options: Any) -> Branch:
        """Count the tracks that cross a line, each way."""
        return self._add(nodes.Line, parse_options(LineOptions, options, self._origin("line")))

    def rule(self, callback: Callable[[RuleFrame], object]) -> Branch:
        """Call a function for each frame, in order, on one of the pipeline's threads."""
        if not callable(callback):
            raise SettingsError(f"{self._origin('rule')}: expected a function, got {callback!r}")
        return self._add(nodes.Rule, callback)

    def publish(self, **options: Any) -> Branch:
        """Send the source's finished records to an MQTT or Kafka broker. Gives this, unchanged."""
        self._add(nodes.Publish, publish_options(options, self._origin("publish")))
        return self

    def video(self, **options: Any) -> Branch:
        """Draw the source's records into a video file or stream. Gives this, unchanged."""
        self._add(nodes.Video, video_options(options, self._origin("video")))
        return self

    def crops(self, **options: Any) -> Branch:
        """Save the object of each of the source's events as a JPEG. Gives this, unchanged."""
        if isinstance(options.get("events"), str):
            options["events"] = [options["events"]]
        self._add(nodes.Crops, parse_options(nodes.CropsOptions, options, self._origin("crops")))
        return self

    def snapshots(self, **options: Any) -> Branch:
        """Set how a server's snapshots and page show the source. Gives this, unchanged."""
        parsed = parse_options(nodes.SnapshotsOptions, options, self._origin("snapshots"))
        self._add(nodes.Snapshots, parsed)
        return self

    def _origin(self, verb: str) -> str:
        return f"{self._draft.origin()}: {verb}"

    def _add(self, kind: Callable[..., nodes.Node], *fields: object) -> Branch:
        draft = self._draft
        if len(draft.nodes) >= MAX_NODES:
            raise SettingsError(f"{draft.origin()}: a graph may have at most {MAX_NODES} nodes")
        draft.nodes.append(kind(self._node, draft.origin(), *fields))
        return Branch(draft, len(draft.nodes) - 1)


class Graph:
    """What to run on each source.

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
    graph: Graph, source_name: str, params: Params | None = None
) -> tuple[nodes.Node, ...]:
    draft = GraphBuilder(source_name, params)
    graph._function(Branch(draft))
    if not any(isinstance(node, nodes.Infer | nodes.Frames) for node in draft.nodes):
        raise SettingsError(f"the graph runs no model on {source_name}: call infer on the stream")
    of_graph = nodes.pixelated_labels(draft.nodes)
    return tuple(
        replace(node, options=node.options.pixelating(of_graph, draft.pixelate))
        if isinstance(node, nodes.Video)
        else node
        for node in draft.nodes
    )


def one_model_graph(model: settings.ModelSpec, *, every: int, track: bool) -> Graph:
    """What `--model` and `run(model=...)` stand for."""

    def function(stream: Branch) -> None:
        stream._draft.origin = lambda: model.file
        objects = stream.infer(model, every=every)
        if track:
            objects.track()

    return Graph(function)


def frames_graph(*, every: int) -> Graph:
    """What `run(model=None)` stands for."""
    options = parse_options(nodes.InferOptions, {"every": every}, "run")
    return Graph(lambda stream: stream._add(nodes.Frames, options))


def with_outputs(
    graph: Graph,
    *,
    publish: Iterable[str] = (),
    video: bool = False,
    pixelate: str | Iterable[str] | None = None,
) -> Graph:
    """What `--publish`, `--video` and `--pixelate` stand for. A graph's own video file is used."""
    added = [
        nodes.Publish(None, "--publish", publish_options({"url": url}, "--publish"))
        for url in publish
    ]
    labels = video_options({"pixelate": pixelate}, "--pixelate").draw.pixelate
    if pixelate is not None and not labels:
        raise SettingsError("pixelate needs one or more labels, such as person")
    flag = "--pixelate" if labels else "--video"
    plain_video = nodes.Video(None, flag, video_options({}, flag))

    def function(stream: Branch) -> None:
        graph._function(stream)
        own = stream._draft.nodes
        stream._draft.pixelate += labels
        has_file = any(isinstance(node, nodes.Video) and not node.options.url for node in own)
        if (video or labels) and not has_file:
            own.append(plain_video)
        own += added

    return Graph(function)
