"""One source on its way through a pipeline: what it has read, and what became of it."""

from __future__ import annotations

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

from ..analytics.figures import CountTotals
from ..config import Sampling
from ..devices.base import Device
from ..errors import OutputError, is_disk_full
from ..frames import HostPicture, Image, Picture, PictureFormat, UntaggedMatrix
from ..media.decode.hardware import DecoderPool
from ..models.converter import FrameConverter
from ..sinks.base import ResultBatch
from ..sinks.crops import save_crops
from ..sinks.publishing import Publisher
from ..sources.spec import SourceSpec
from .blueprint import CompiledGraph
from .burst import FrameBatch
from .checkpoint import Checkpoint
from .film import Film
from .flow import GraphExecutor, Passage
from .pixelator import Pixelator
from .plan import ExecutionPlan, InputSizes
from .pool_sizes import PoolSizes
from .studio import Studio

log = logging.getLogger(__name__)

Status = Literal["waiting", "running", "ok", "partial", "failed"]
STOPPED = "the run was stopped before its end"


def failed_report(message: str) -> dict[str, Any]:
    """What `SourceSpec.report` has, for a source that is not even tried."""
    counts = "frames processed skipped dropped failed crops_skipped at_max_objects still"
    outcome = {"status": "failed", "message": message, "finished": False}
    return outcome | {"decoder": None, "software_reason": None} | dict.fromkeys(counts.split(), 0)


def _compiles_each_shape(blueprint: CompiledGraph) -> bool:
    return any(model.engine.compiles_each_shape for model in blueprint.models.values())


@dataclass(slots=True, eq=False)
class Delivery:
    """A run of one source's results, in order, or without any, the mark that it has ended.

    Attributes:
        checkpoint: From where to go on once these results, and all before them, are stored.
        note: For the source, when it is acknowledged.
    """

    source: Source
    records: ResultBatch | None
    made_at: float
    checkpoint: Checkpoint | None = None
    publishers: tuple[Publisher, ...] = ()
    note: Any = None


@dataclass(frozen=True)
class RuntimeContext:
    """What the sources of one pipeline have in common.

    Attributes:
        software_reason: Why there are no `decoders`, unless that was asked for or is usual.
        relay: Delivers after publishing, which may have to wait.
        prepare: Makes models ready for input sizes in the background.
        rate: Frames a second of sources that state none.
        checkpoints: Whether files make checkpoints.
        with_params: Whether records carry their source's params.
        with_images: Whether they carry their frames.
    """

    device: Device
    tuning: PoolSizes
    decoders: DecoderPool | None
    software_reason: str | None
    deliver: Callable[[Delivery | BaseException], None]
    relay: Callable[[Delivery], None]
    prepare: Callable[[InputSizes], list[Future[None]]]
    untagged: UntaggedMatrix | None
    sampling: Sampling | None
    rate: float | None
    checkpoints: bool
    with_params: bool
    with_images: bool
    studio: Studio
    renderer: FrameConverter


class Source(ABC):
    """Decoders take turns at it. The consumer calls `count`, `return_credits` and `settle`.

    Attributes:
        entered: Frames that were sent to the graph.
        consumed: Those of them whose records have reached the consumer.
        still: Those among the `skipped` that only `motion` nodes left out.
        processed_before: By earlier runs, from whose checkpoint this one goes on.
        turned_away: Decoded frames that were dropped before they could enter.
        video_seconds: The part of `output_seconds` that records waited for their video.
        finished: Whether it was read to its end, so that another try would give no more.
    """

    def __init__(
        self, source: SourceSpec, blueprint: CompiledGraph, shared: RuntimeContext
    ) -> None:
        self.source = source
        self.name = source.name
        self.blueprint: CompiledGraph | None = blueprint
        self.status: Status = "waiting"
        self.message: str | None = None
        self.finished = False
        self.decoder: str | None = None
        self.software_reason: str | None = None
        self.entered = 0
        self.skipped = 0
        self.still = 0
        self.consumed = 0
        self.processed_before = 0
        self.turned_away = 0
        self.crops_skipped = 0
        self.at_max_objects = 0
        self.inference_seconds = 0.0
        self.output_seconds = self.video_seconds = 0.0
        self._shared = shared
        # True once any of its graphs has such an engine. Other sources never ask `_compilations`.
        self._compiles = _compiles_each_shape(blueprint)
        self._errors = 0
        self._notices: list[str] = []
        self._has_lost_a_crop = False
        # The totals of zones and lines are those after the last record that was consumed.
        self._tallied: tuple[Sequence[CountTotals], int] = (), 0
        self._film: Film | None = None
        self._pixelator: Pixelator | None = None
        self._first_error: str | None = None
        self._planning = threading.Lock()
        # Made when first needed, so that the many files that wait take little memory.
        self._plan: ExecutionPlan | None = None
        self._flow: GraphExecutor | None = None

    @abstractmethod
    def return_credits(self, delivery: Delivery, now: float) -> None:
        """The consumer is done with it."""

    @abstractmethod
    def cancel(self, reason: str) -> None:
        """Settle now, and end soon. Safe from any thread."""

    @property
    @abstractmethod
    def frame_seconds(self) -> float:
        """The nominal time between frames, once there has been one."""

    @property
    def processed(self) -> int:
        return self.consumed - self._errors

    @property
    def settled(self) -> bool:
        return self.status not in ("waiting", "running")

    def notice(self, text: str) -> None:
        """Log it once, and keep it in the report's message. The status does not change."""
        if text not in self._notices:
            self._notices.append(text)
            log.warning("%s: %s", self.name, text)

    def _full_message(self, fault: str | None) -> str | None:
        message = "; ".join(filter(None, [fault, *self._notices]))
        return f"{self.name}: {message}" if message else None

    def prepare_for(self, blueprint: CompiledGraph) -> None:  # noqa: B027
        """Wait until changing to this graph would cost no frame."""

    def change_graph(self, blueprint: CompiledGraph) -> None:
        """For the frames still to be read. Safe from any thread."""
        with self._planning:
            if self.blueprint:
                self._compiles |= _compiles_each_shape(blueprint)
                self._plan = self._plan and ExecutionPlan(blueprint, self._plan)
                self.blueprint = blueprint

    def _current_plan(self) -> ExecutionPlan:
        if plan := self._plan:
            return plan
        with self._planning:
            assert self.blueprint
            plan = self._plan = ExecutionPlan(self.blueprint)
        return plan

    def _compilations(self, plan: ExecutionPlan, format: PictureFormat) -> list[Future[None]]:
        """Start those that such frames need, for which no worker must be left to wait."""
        sizes = plan.input_sizes(format)
        return self._shared.prepare([pair for pair in sizes if pair[0].engine.compiles_each_shape])

    def _on_device(self, picture: Picture, software_reason: str | None) -> Picture:
        if not isinstance(picture, HostPicture):
            return picture
        self._shared.device.copies.allow("pixels", f"{software_reason}")
        return self._shared.device.adopt(picture)

    def _new_burst(
        self, plan: ExecutionPlan, numbers: list[int], times: list[float], pictures: list[Picture]
    ) -> FrameBatch:
        """Counts the frames as entered or skipped."""
        shared = self._shared
        burst = FrameBatch(self.name, numbers, times, pictures, shared.device)
        burst.keeps_pictures = bool(plan.videos or plan.crops or shared.with_images)
        plan.selection.thin(burst, shared.renderer)
        self.entered += len(burst.numbers)
        if burst.left_out:
            self.skipped += burst.left_out
            self.still += burst.still
        return burst

    def _running_flow(self) -> GraphExecutor:
        self._flow = self._flow or GraphExecutor(self._done, self._shared.deliver)
        return self._flow

    def _end(self, fault: str | None, *, finished: bool) -> None:
        """No more frames will be read."""
        if not self.settled:
            self.message, self.finished = fault, finished
        self._running_flow().end()

    def _done(self, passage: Passage | None) -> None:
        delivery = Delivery(self, None, time.monotonic())
        if passage:
            delivery.records = records = passage.burst.records(passage.plan.revision)
            delivery.publishers = passage.plan.publishers
            if self._shared.with_params:
                records.params = self.source.params
            self.crops_skipped += passage.burst.crops_skipped
            self.at_max_objects += passage.burst.at_max_objects
            for text in passage.burst.notices:
                self.notice(text)
            self.inference_seconds += (delivery.made_at - passage.entered_at) * len(passage.burst)
            if passage.plan.pixelated and not self._pixelator:
                self._pixelator = Pixelator(passage.plan, is_live=self.source.is_live)
            if self._pixelator:
                self._pixelator.update(passage)
            self._complete(delivery, passage)
        if self._pixelator:
            self._look_ahead(self._pixelator, delivery, passage)
        else:
            self._output(delivery, passage)

    def _look_ahead(
        self, pixelator: Pixelator, delivery: Delivery, passage: Passage | None
    ) -> None:
        """See Note [Looking ahead]."""
        if passage:
            for ready in pixelator.put(delivery, passage):
                self._output(*ready)
        else:
            for ready in pixelator.flush(finished=self.finished):
                self._output(*ready)
            self._output(delivery, None)

    def _output(self, delivery: Delivery, passage: Passage | None) -> None:
        if passage and delivery.records and passage.burst.keeps_pictures:
            self._use_pictures(delivery.records, passage)
        if self._film:
            self._film.put(delivery, passage)
        else:
            self._deliver(delivery)

    def _use_pictures(self, records: ResultBatch, passage: Passage) -> None:
        shared, burst, plan = self._shared, passage.burst, passage.plan
        pictures = [burst.given_pictures[place] for place in burst.places]
        if shared.with_images:
            records.images = [Image(picture, shared.renderer) for picture in pictures]
        if plan.crops and shared.studio.folder:
            labels = plan.pixelated if plan.crops.pixelate else ()
            covered = [burst.regions[at].boxes(labels) if labels else [] for at in burst.places]
            try:
                save_crops(
                    records, pictures, covered, plan.crops, shared.renderer, shared.studio.folder
                )
            except OutputError as error:
                self._lose_crop(error)
        if plan.videos and not self._film:
            self._film = Film(self, shared.studio, self._deliver, sampled=bool(shared.sampling))

    def _lose_crop(self, error: OutputError) -> None:
        """As with a video: a camera goes on, a file stops, and a full disk stops a job."""
        if not self.source.is_live:
            if is_disk_full(error):
                raise error
            self.cancel(str(error))
        if not self._has_lost_a_crop:
            self._has_lost_a_crop = True
            log.warning("%s: %s", self.name, error)

    def _deliver(self, delivery: Delivery) -> None:
        self._shared.deliver(delivery)

    @abstractmethod
    def _complete(self, delivery: Delivery, passage: Passage) -> None:
        """Add to a delivery, in order, and after a barrier before any state changes again."""

    def count(self, records: ResultBatch, start: int, end: int) -> None:
        """These of the records have reached the consumer."""
        self.consumed += end - start
        if end > start:
            self._tallied = records.tallies, end - 1
        for index in records.extras:
            if start <= index < end and (error := records.error(index)):
                self._errors += 1
                self._first_error = self._first_error or f"frame {records.frames[index]}: {error}"

    def settle(self, interruption: str | None = None) -> None:
        """Fix the status, once the last result is consumed or the run is cut short."""
        if not self.settled:
            failures = (
                self._first_error and f"{self._errors} frame(s) failed, first {self._first_error}"
            )
            self.message = "; ".join(filter(None, [self.message, interruption, failures])) or None
            self.finished = self.finished and not interruption
            self.status = "ok" if not self.message else "partial" if self.processed else "failed"

    def release(self) -> None:
        """Let go of models, state and frames in flight, once no thread will move them on."""
        with self._planning:
            if self._flow:
                self._flow.discard()
            if self.blueprint and (memory := self.blueprint.script_memory):
                memory.release()
            self.blueprint = self._plan = self._flow = self._pixelator = None

    def report(self) -> dict[str, Any]:
        """Once settled, frames = processed + skipped + dropped + failed."""
        processed, entered, skipped = self.processed, self.entered, self.skipped
        return {
            "status": self.status,
            "message": self._full_message(self.message),
            "finished": self.finished and self.settled,
            "decoder": self.decoder,
            "software_reason": self.software_reason,
            "frames": entered + skipped,
            "processed": processed,
            "skipped": skipped,
            "dropped": 0,
            "failed": entered - processed if self.settled else self._errors,
            "crops_skipped": self.crops_skipped,
            "at_max_objects": self.at_max_objects,
            "still": self.still,
        } | self._outputs_report()

    def _outputs_report(self) -> dict[str, Any]:
        report: dict[str, Any] = {}
        tallies, frame = self._tallied
        for tally in tallies:
            report.setdefault(f"{tally.figure.KIND}s", {})[tally.figure.name] = tally.totals(frame)
        return report | {"videos": self._film.report()} if self._film else report
