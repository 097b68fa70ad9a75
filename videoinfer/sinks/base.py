"""The `Sink` interface, and the batches of results that sinks are given.

There are two kinds. A run's own sinks, such as JSON Lines, serve all of its sources, and are called
by the consumer loop. A `SourceSink` is a verb of the graph, and has an instance for each source
that uses it. Those come first, so that what they add, such as a crop's path, reaches the records.
"""

import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..analytics.counting import CountTotals
from ..analytics.views import Sightings, ViewChooser
from ..config import RunConfig
from ..devices.base import Device
from ..errors import OutputError, SettingsError
from ..frames import Image, Picture
from ..media.decode.packet_tap import ClipPacket, PacketTap
from ..models.converter import FrameConverter
from ..overlay.regions import Regions
from ..results import Objects, Result
from ..sources.spec import FileSignature, SourceSpec
from ..stats import SourceStats
from ..util.options import parse_options
from .checkpoint import Checkpoint
from .history import CameraHistory

log = logging.getLogger(__name__)

Options = TypeVar("Options")
Service = TypeVar("Service")


@dataclass(slots=True, eq=False)
class SinkFrame:
    """A decoded frame, for the sinks that ask for them.

    Attributes:
        regions: What must be pixelated in it.
        index: Its place among the batch's results, or None if it did not enter the graph.
        ran: The detectors that ran on it, by their names in `ResultBatch.detectors`.
    """

    number: int
    seconds: float
    wall_time: float | None
    picture: Picture
    regions: Regions
    index: int | None = None
    ran: Collection[str] = ()


@dataclass(slots=True, eq=False)
class ResultBatch:
    """Consecutive results of one source, with their objects in one table.

    Attributes:
        ends: Where each frame's objects end in the table.
        extras: By position, the further fields of `Result` for the frames that have any.
        wall_times: For a live source, or a file with a clock, each frame's `wall_time`.
        params: The source's, if they are to be written.
        totals: Those of the graph's zones and lines.
        pictures: While the batch passes sinks that need them.
        pixelated: With those, the labels that the graph covers.
        detectors: With those, each object's detector, if nodes may share a model's name.
        packets: For clips, a file's own since the last batch. A camera's stay in its `packet_tap`.
            For either, None if they cannot be used.
        first_seconds: With those, the time of its first frame, in the graph or not.
        sightings: For each `index` node that has any.
    """

    source: str
    frames: list[int]
    times: list[float]
    width: int
    height: int
    objects: Objects
    ends: list[int]
    extras: dict[int, dict[str, Any]]
    revision: int
    wall_times: list[float] | None = None
    params: Mapping[str, Any] | None = None
    totals: Sequence[CountTotals] = ()
    images: list[Image] | None = None
    pictures: Sequence[SinkFrame] = ()
    pixelated: tuple[str, ...] = ()
    detectors: NDArray[np.object_] | None = None
    packets: Sequence[ClipPacket] | None = ()
    first_seconds: float = 0.0
    sightings: Mapping[ViewChooser, Sightings] | None = None

    def result(self, index: int) -> Result:
        objects = self.objects[self.ends[index - 1] if index else 0 : self.ends[index]]
        where = self.source, self.frames[index], self.times[index], self.width, self.height
        wall_time = self.wall_times[index] if self.wall_times else None
        extras = self.extras.get(index, {})
        image = self.images[index] if self.images else None
        return Result(
            *where, objects, revision=self.revision, wall_time=wall_time, image=image, **extras
        )

    def error(self, index: int) -> str | None:
        return self.extras[index].get("error") if index in self.extras else None


class SinkSource(Protocol):
    """What a sink may know of a source.

    Attributes:
        finished: It was read to its end.
        consumed: How many of its records have reached the consumer.
        unwritten: How many of those were lost to a full disk, which their sink counts.
        signature: Of a file as it was opened, if checkpoints are made.
        history: Of a live source, from earlier runs.
        packet_tap: While its graph makes clips of its own packets.
    """

    name: str
    spec: SourceSpec
    is_live: bool
    finished: bool
    consumed: int
    unwritten: int
    signature: FileSignature | None
    history: CameraHistory
    packet_tap: PacketTap | None

    @property
    def finalized(self) -> bool:
        """Its status is fixed: it has ended, or has been removed or stopped."""

    @property
    def frame_seconds(self) -> float:
        """The nominal time between frames, once there has been one."""

    def stats(self) -> SourceStats: ...


class Sink:
    """Somewhere that results go. It is called by one thread at a time, in each source's order."""

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        """Take a source's next results. Copy what is kept, since Python users may change them."""

    def checkpoint(self, source: SinkSource, checkpoint: Checkpoint) -> None:
        """A file may resume from after the last `write`. Add any state that this will need."""

    def end(self, source: SinkSource) -> None:
        """The source will give no more."""

    def stats(self, stats: SourceStats) -> None:
        """Add to the source's statistics. Safe from any thread."""

    def close(self) -> None:
        """Finish writing, and free what it holds. It is called whatever has failed before."""


class OnEnd(Sink):
    """A sink that only calls a function with each source that has ended."""

    def __init__(self, function: Callable[[SinkSource], None]) -> None:
        self._function = function

    def end(self, source: SinkSource) -> None:
        self._function(source)


@dataclass(eq=False)
class SinkContext:
    """What the source sinks of one pipeline have in common.

    Attributes:
        on_error: Stops the pipeline with an error, from any thread.
        closed: The pipeline is stopping, so waiting work is given up.
    """

    config: RunConfig
    device: Device
    converter: FrameConverter
    on_error: Callable[[BaseException], None]
    closed: bool = False
    services: dict[type, Any] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def service(self, kind: type[Service]) -> Service:
        """The pipeline's one instance of a class, such as a pool of connections."""
        with self._lock:
            if kind not in self.services:
                self.services[kind] = kind()
            service: Service = self.services[kind]
        return service

    def require_folder(self, verb: str) -> None:
        if not self.config.out:
            raise SettingsError(
                f"{verb} writes files, so it needs a folder: give --out, or `out` in Python"
            )


class SourceSink(Sink, Generic[Options]):
    """A sink that a graph asks for by its verb. Each is listed in `SINKS`.

    An instance serves one source until that ends, through every change of its graph. Any call that
    may wait runs on a sink thread, never on one that decodes or infers. An `OutputError` fails the
    source, unless the disk is full, which stops the pipeline as any other exception does.

    Attributes:
        schema: The verb's options.
        frames: Which frames `batch.pictures` must have: those that enter the graph, or all.
        in_fingerprint: Whether it bears on the stored results, so that a job cannot resume without.
        options: Of each of its nodes in the source's present graph, which may have none.
    """

    verb: ClassVar[str]
    schema: ClassVar[type[msgspec.Struct]]
    frames: ClassVar[Literal["none", "processed", "all"]] = "none"
    in_fingerprint: ClassVar[bool] = True

    def __init__(self, source: SinkSource, context: SinkContext) -> None:
        self.context = context
        self.options: Sequence[Options] = ()
        self._source, self._has_warned = source, False

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: str) -> Any:
        """The options of one call of the verb. Raises SettingsError, starting with `origin`."""
        return parse_options(cls.schema, values, origin)

    @classmethod
    def check(cls, options: Options, earlier: Sequence[Options]) -> None:
        """Raise SettingsError if it cannot go with the graph's earlier nodes of this verb."""

    @classmethod
    def require(cls, options: Options, context: SinkContext) -> None:
        """Raise SettingsError if the pipeline lacks what it needs. Called before models load."""

    @classmethod
    def prepare(cls, options: Options, context: SinkContext) -> None:
        """Connect or warm up, once the whole graph has passed its checks."""

    def configure(self, options: Sequence[Options]) -> None:
        """Before the first batch of each graph."""
        self.options = options

    def restore(self, source: SinkSource, checkpoint: Checkpoint) -> None:
        """After the first `configure`, if the source resumes."""

    def ignores(self, batch: ResultBatch) -> bool:
        """True if `write` would do nothing. A batch that all sinks ignore is not given to them."""
        return False

    def may_block(self, batch: ResultBatch) -> bool:
        """False saves the hand-over to a sink thread, if `write` will not wait or do I/O."""
        return True

    def interrupt(self) -> None:
        """Free a call that is waiting, from another thread."""

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        """An `OutputError` fails a file. A camera goes on without that output, as with a video."""
        try:
            yield
        except OutputError as error:
            if not self._source.is_live:
                raise
            self._warn(error)

    def _warn(self, problem: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s: %s", self._source.name, problem)
