"""The immutable description of one source's graph: a tuple of nodes, each after its input."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ..analytics.figures import LineOptions, ZoneOptions
from ..analytics.motion import MotionOptions
from ..analytics.track_options import TrackOptions
from ..models.settings import ModelSpec
from ..sinks.publishing.options import PublishOptions
from .rules import RuleFrame
from .video_options import VideoOptions

_Share = Annotated[float, Meta(ge=0, le=1)]
_Pixels = Annotated[float, Meta(ge=0)]
_Pad = Annotated[float, Meta(ge=0, le=10)]
_Count = Annotated[int, Meta(ge=1, le=16)]


class InferOptions(msgspec.Struct, frozen=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1)] | None = None
    every: Annotated[int, Meta(ge=1, le=10**9)] = 1
    keep: Literal["latest", "best", "vote"] = "latest"
    pad: _Pad = 0.0
    max_crops: Annotated[int, Meta(ge=1, le=10_000)] = 300


class RegionOptions(msgspec.Struct, frozen=True, kw_only=True):
    box: tuple[_Share, _Share, _Share, _Share]

    def __post_init__(self) -> None:
        if self.box[0] >= self.box[2] or self.box[1] >= self.box[3]:
            raise ValueError("box is left, top, right, bottom, and must not be empty")


class TilesOptions(msgspec.Struct, frozen=True, kw_only=True):
    columns: _Count = 2
    rows: _Count = 2
    overlap: Annotated[float, Meta(ge=0, le=0.9)] = 0.2
    whole: bool = False


class WhereOptions(msgspec.Struct, frozen=True, kw_only=True):
    label: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    min_score: _Share | None = None
    max_score: _Share | None = None
    min_width: _Pixels | None = None
    max_width: _Pixels | None = None
    min_height: _Pixels | None = None
    max_height: _Pixels | None = None
    zone: str | None = None


class CropsOptions(msgspec.Struct, frozen=True, kw_only=True):
    events: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    pad: _Pad = 0.1
    pixelate: bool = True


class SnapshotsOptions(msgspec.Struct, frozen=True, kw_only=True):
    pixelate: bool = True


@dataclass(frozen=True)
class Node:
    """
    Attributes:
        input: The position of the node that this one was called on, or None for the stream.
        origin: Where it was written, as `file:line`.
    """

    input: int | None
    origin: str = field(compare=False)


@dataclass(frozen=True)
class Infer(Node):
    model: ModelSpec
    options: InferOptions


@dataclass(frozen=True)
class Frames(Node):
    """Gives records for frames on which no model runs, for a caller who wants their images."""

    options: InferOptions


@dataclass(frozen=True)
class Region(Node):
    options: RegionOptions


@dataclass(frozen=True)
class Tiles(Node):
    options: TilesOptions


@dataclass(frozen=True)
class Where(Node):
    options: WhereOptions


@dataclass(frozen=True)
class Track(Node):
    options: TrackOptions


@dataclass(frozen=True)
class Motion(Node):
    options: MotionOptions


@dataclass(frozen=True)
class Zone(Node):
    options: ZoneOptions


@dataclass(frozen=True)
class Line(Node):
    options: LineOptions


@dataclass(frozen=True)
class Rule(Node):
    callback: Callable[[RuleFrame], object]


@dataclass(frozen=True)
class Publish(Node):
    """Sends the source's finished records, wherever in the graph it stands."""

    options: PublishOptions


@dataclass(frozen=True)
class Video(Node):
    """Draws the source's finished records, wherever in the graph it stands."""

    options: VideoOptions


@dataclass(frozen=True)
class Crops(Node):
    """Saves the objects of the source's events, wherever in the graph it stands."""

    options: CropsOptions


@dataclass(frozen=True)
class Snapshots(Node):
    """Sets how a server shows the source, wherever in the graph it stands."""

    options: SnapshotsOptions


def pixelated_labels(nodes: Iterable[Node]) -> tuple[str, ...]:
    """All that any of a graph's videos covers."""
    drawings = (node.options.draw for node in nodes if isinstance(node, Video))
    return tuple(dict.fromkeys(label for draw in drawings for label in draw.pixelate))


def snapshot_labels(nodes: Sequence[Node]) -> frozenset[str]:
    """Those that a server's pictures cover."""
    is_clear = any(isinstance(node, Snapshots) and not node.options.pixelate for node in nodes)
    return frozenset(() if is_clear else pixelated_labels(nodes))
