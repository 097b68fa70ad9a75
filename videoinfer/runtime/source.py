"""What all kinds of source have in common, from a decoded frame to its acknowledgement."""

import logging
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ..analytics.counting import CountOptions, CountTotals
from ..config import RunConfig
from ..devices.base import Device
from ..frames import HostPicture, Picture, PictureFormat
from ..graph.batch import FrameBatch
from ..graph.executor import GraphExecutor
from ..graph.pixelation import Pixelator
from ..graph.plan import CompiledGraph, ExecutionPlan
from ..media.decode.live.packets import Timer
from ..media.decode.packet_tap import PacketTap
from ..media.decode.session import DecodeOptions
from ..sinks.base import SinkContext
from ..sinks.checkpoint import Checkpoint
from ..sinks.clips import ClipSink
from ..sinks.history import CameraHistory
from ..sources.spec import FileSignature, SourceSpec
from ..stats import SourceStats, Status
from ..util.threads import PoolTask, SourcePool
from .admission import AdmissionController
from .file_queue import FileQueue
from .muxer import StreamMuxer
from .pool_sizes import PoolSizes
from .result_images import result_images
from .sink_chain import SinkChain
from .store import ModelStore

log = logging.getLogger(__name__)

# For the consumer loop: a source's next batch of results, or with None its end.
Delivery = tuple["Source", FrameBatch | None]
# For clips. A file's decoders may run thousands of packets ahead of its frames.
_TAPPED_LIVE_PACKETS, _TAPPED_FILE_PACKETS = 1024, 8192


class SourcePools(NamedTuple):
    """The threads of files, or those of cameras, which a file that waits must not hold up."""

    decode: SourcePool
    sinks: SourcePool


@dataclass(frozen=True, kw_only=True)
class RuntimeContext:
    """What the sources of one pipeline have in common.

    Attributes:
        software_reason: Why there is no hardware decoder, unless that was asked for or usual.
        deliver: Queues results for the consumer loop, or an error that stops it.
        sources_left: How many sources have a claim on the GPU's decoders.
    """

    config: RunConfig
    device: Device
    sizes: PoolSizes
    decoding: DecodeOptions
    software_reason: str | None
    store: ModelStore
    sinks: SinkContext
    deliver: Callable[[Delivery | BaseException], None]
    sources_left: Callable[[], int]
    file_pools: SourcePools
    live_pools: SourcePools
    files: FileQueue
    admission: AdmissionController
    muxer: StreamMuxer
    timer: Timer


class Source(PoolTask):
    """One source in a pipeline. Its turns on a decode pool read frames and send them to its graph.

    Its subclasses differ in backpressure: a file waits for credits, and a camera drops frames.

    Attributes:
        entered: Frames that were sent to the graph.
        consumed: Those of them whose records have reached the consumer.
        processed_before: By earlier runs, from whose checkpoint this one goes on.
        refused: Decoded frames that were dropped before they could enter.
        inference_seconds: Summed over its frames, their time in the graph.
        output_seconds: Likewise, from then until they were acknowledged.
        video_seconds: The part of that in which they waited for their video.
        unwritten: Records that were lost to a full disk.
        finished: Whether it was read to its end, so that another try would give no more.
        has_packets: Whether clips may copy its packets. If not, they encode its frames.
    """

    has_packets = True

    def __init__(self, spec: SourceSpec, graph: CompiledGraph, context: RuntimeContext) -> None:
        pools = context.live_pools if spec.is_live else context.file_pools
        super().__init__(pools.decode)
        self.spec, self.name, self.is_live = spec, spec.name, spec.is_live
        self.graph: CompiledGraph | None = graph
        self.history: CameraHistory = graph.history
        self.signature: FileSignature | None = None
        self.packet_tap: PacketTap | None = None
        self.status: Status = "waiting"
        self.message: str | None = None
        self.finished = False
        self.entered = self.consumed = self.processed_before = self.refused = 0
        self.inference_seconds = self.output_seconds = self.video_seconds = 0.0
        self._context, self._sink_pool = context, pools.sinks
        # The figures that are counted as frames go by. `stats` adds the rest.
        self._counters = SourceStats()
        self.unwritten = 0
        self._first_error: str | None = None
        self._notices: list[str] = []
        # The totals of zones and lines are those after the last record that was consumed.
        self._totals: tuple[Sequence[CountTotals], int] = (), 0
        self._planning = threading.Lock()
        # Made when first needed, so that the many files that wait take little memory.
        self._plan: ExecutionPlan | None = None
        self._executor: GraphExecutor | None = None
        self._readiness: tuple[ExecutionPlan, PictureFormat, list[Future[None]]] | None = None
        self._pixelator: Pixelator | None = None
        self._sinks: SinkChain | None = None
        # See Note [Looking ahead].
        self._awaiting_regions: deque[tuple[FrameBatch, ExecutionPlan]] | None = None
        self._frames_awaiting_regions = 0

    @property
    @abstractmethod
    def frame_seconds(self) -> float:
        """The nominal time between frames, once there has been one."""

    @abstractmethod
    def cancel(self, reason: str) -> None:
        """Finalize now, and end soon. Safe from any thread."""

    @abstractmethod
    def close_input(self) -> None:
        """Free the decoder, inside `Device.activate`, when no other thread is taking a turn."""

    @abstractmethod
    def _complete(self, batch: FrameBatch, plan: ExecutionPlan) -> None:
        """Called in order as each batch leaves the graph. After a barrier, no state is newer."""

    @abstractmethod
    def _return_credits(self, batch: FrameBatch | None, now: float) -> None: ...

    @property
    def processed(self) -> int:
        return self.consumed - self._counters.failed

    @property
    def finalized(self) -> bool:
        return self.status not in ("waiting", "running")

    def notice(self, text: str) -> None:
        """Log it once, and keep it in the source's message. The status does not change."""
        if text not in self._notices:
            self._notices.append(text)
            log.warning("%s: %s", self.name, text)

    def prepare_for(self, graph: CompiledGraph) -> None:
        """Wait until changing to this graph would cost no frame."""

    def change_graph(self, graph: CompiledGraph) -> None:
        """For the frames still to be read. Safe from any thread."""
        with self._planning:
            if self.graph:
                self._plan = self._plan and ExecutionPlan(graph, self._plan)
                self.graph, self._readiness = graph, None
                self._tap_packets()

    def _tap_packets(self) -> None:
        """For as long as the plan has clips that can be made of the source's own packets."""
        plan, limit = self._plan, _TAPPED_LIVE_PACKETS if self.is_live else _TAPPED_FILE_PACKETS
        clips = plan.outputs.get(ClipSink) if plan else None
        may_copy = plan and clips and clips[0].may_copy(plan.pixelation.labels)
        is_wanted = may_copy and self.has_packets
        self.packet_tap = (self.packet_tap or PacketTap(limit)) if is_wanted else None
        if plan and clips and not is_wanted:
            plan.keep_all_pictures()

    # Into the graph, on a decode thread.

    def _current_plan(self) -> ExecutionPlan:
        if plan := self._plan:
            return plan
        with self._planning:
            assert self.graph
            plan = self._plan = ExecutionPlan(self.graph)
            self._tap_packets()
        return plan

    def _models_ready(self, plan: ExecutionPlan, format: PictureFormat) -> bool:
        """If not, the source is woken when they are. Raises what stopped them."""
        known = self._readiness
        if not known or known[0] is not plan or known[1] is not format:
            futures = self._context.store.ready(plan.input_sizes(format), eagerly=self.is_live)
            known = self._readiness = plan, format, futures
            for future in futures:
                future.add_done_callback(lambda _: self.wake())
        pending = known[2]
        while pending and pending[-1].done():
            pending.pop().result()
        return not pending

    def _on_device(self, picture: Picture, software_reason: str | None) -> Picture:
        if not isinstance(picture, HostPicture):
            return picture
        self._context.device.copies.allow("pixels", f"{software_reason}")
        return self._context.device.adopt(picture)

    def _select(self, batch: FrameBatch, plan: ExecutionPlan) -> None:
        """Leave in a new batch the frames that the graph wants, and count them."""
        if not self.has_packets:
            batch.packets = None
        elif (tap := self.packet_tap) and ClipSink in plan.outputs:
            if not self.is_live:
                batch.packets = tap.take()
            if not tap.can_copy:
                # Pictures that the graph did not want have been passed over in this batch.
                if not (batch.packets and plan.selector and not plan.needs_all_frames):
                    batch.packets = None
                plan.keep_all_pictures()
        batch.keeps_pictures = plan.keeps_pictures or self._context.config.images
        if plan.selector:
            plan.selector.thin(batch, self._context.sinks.converter)
            self._counters.skipped += batch.left_out
            self._counters.still += batch.still
        self.entered += len(batch.numbers)

    def _running_executor(self) -> GraphExecutor:
        self._executor = self._executor or GraphExecutor(self._done, self._context.deliver)
        return self._executor

    def _end(self, fault: str | None, *, finished: bool) -> None:
        """No more frames will be read."""
        if not self.finalized:
            self.message, self.finished = fault, finished
        self._running_executor().end(self._all_done)

    # Out of the graph, on the thread that ran its last step.

    def _done(self, batch: FrameBatch, plan: ExecutionPlan) -> None:
        results, counters = batch.finish(plan.revision, plan.unwritten), self._counters
        if self._context.config.write_params:
            results.params = self.spec.params
        counters.crops_skipped += batch.crops_skipped
        counters.at_max_objects += len(batch.at_max_objects)
        for text in batch.notices:
            self.notice(text)
        counters.detector_intervals = plan.detector_intervals
        self.inference_seconds += (batch.done_at - batch.entered_at) * len(batch.numbers)
        if plan.pixelation.labels and not self._pixelator:
            self._pixelator = Pixelator(plan.pixelation, is_live=self.is_live)
        if self._pixelator:
            self._pixelator.update(batch, plan.pixelation)
        for index, spans in batch.watched.items() if batch.watched else ():
            results.extras.setdefault(index, {})["watched"] = spans
        self._complete(batch, plan)
        if self._pixelator:
            self._awaiting_regions = self._awaiting_regions or deque()
            self._awaiting_regions.append((batch, plan))
            self._frames_awaiting_regions += len(batch.decoded_numbers)
            self._output_covered(self._pixelator)
        else:
            self._output(batch, plan)

    def _all_done(self) -> None:
        if not self.finished:
            for batch, _ in self._awaiting_regions or ():
                # The run that resumes will see further, and must draw these frames again.
                batch.checkpoint = None
        self._flush_pixelator()
        if self._sinks:
            self._sinks.put(None, self._current_plan().outputs)
        else:
            self._deliver(None)

    def _flush_pixelator(self) -> None:
        if self._pixelator:
            self._pixelator.flush()
            self._output_covered(self._pixelator)

    def _output_covered(self, pixelator: Pixelator) -> None:
        while self._awaiting_regions and not pixelator.holds(self._awaiting_regions[0][0]):
            batch, plan = self._awaiting_regions.popleft()
            self._frames_awaiting_regions -= len(batch.decoded_numbers)
            # The wait was for the models, and must not count as the video's.
            batch.done_at = time.monotonic()
            self._output(batch, plan)
        if self._frames_awaiting_regions:
            self.wake()

    def _output(self, batch: FrameBatch, plan: ExecutionPlan) -> None:
        if batch.keeps_pictures:
            if self._context.config.images:
                batch.results.images = result_images(batch, plan, self._context.sinks.converter)
            if plan.keeps_pictures:
                batch.attach_pictures(plan.detectors)
                batch.results.pixelated = plan.pixelation.labels
            batch.decoded_pictures = []
        if plan.outputs or self._sinks:
            batch.results.packets = batch.packets
            batch.results.first_seconds = batch.decoded_times[0]
            self._sink_chain().put(batch, plan.outputs)
        else:
            self._deliver(batch)

    def _sink_chain(self, start: Checkpoint | None = None) -> SinkChain:
        self._sinks = self._sinks or SinkChain(
            self, self._context.sinks, self._sink_pool, self._deliver, self.cancel, start
        )
        return self._sinks

    def _deliver(self, batch: FrameBatch | None) -> None:
        if batch is not None and self._sinks and self._plan and self._plan.needs_all_frames:
            self.video_seconds += (time.monotonic() - batch.done_at) * len(batch.numbers)
        self._context.deliver((self, batch))

    # In the consumer loop.

    def count(self, batch: FrameBatch, start: int, end: int) -> None:
        """These of its results have reached the consumer."""
        results, counters = batch.results, self._counters
        self.consumed += end - start
        if end > start:
            self._totals = results.totals, end - 1
        for index in results.extras:
            if start <= index < end and (error := results.error(index)):
                counters.failed += 1
                self._first_error = self._first_error or f"frame {results.frames[index]}: {error}"
        if checkpoint := batch.checkpoint:
            errors = {"errors": counters.failed, "first_error": self._first_error}
            checkpoint.counts = replace(checkpoint.counts, **errors)
            checkpoint.notices = list(self._notices)

    def ack(self, batch: FrameBatch | None, now: float) -> None:
        """The consumer is done with a batch, or with the end, so more frames may be read."""
        if batch is not None:
            self.output_seconds += (now - batch.done_at) * len(batch.numbers)
        self._return_credits(batch, now)

    def finalize(self, interruption: str | None = None) -> None:
        """Fix the status, once the last result is consumed or the run is cut short."""
        if not self.finalized:
            first, count = self._first_error, self._counters.failed
            failures = first and f"{count} frame(s) failed, first {first}"
            self.message = "; ".join(filter(None, [self.message, interruption, failures])) or None
            self.finished = self.finished and not interruption
            self.status = "ok" if not self.message else "partial" if self.processed else "failed"

    def release(self) -> None:
        """Let go of models, state and frames in flight, once no thread will move them on."""
        with self._planning:
            if self._executor:
                self._executor.discard()
            if self.graph and (memory := self.graph.script_memory):
                memory.release()
            self.graph = self._plan = self._executor = self._readiness = None
            self._pixelator = self._awaiting_regions = self.packet_tap = None

    def _full_message(self, fault: str | None) -> str | None:
        message = "; ".join(filter(None, [fault, *self._notices]))
        return f"{self.name}: {message}" if message else None

    def _counts(self) -> dict[CountOptions, dict[str, float]]:
        """Its lines and zones, each with its totals."""
        totals, frame = self._totals
        return {own.options: own.at(frame) for own in totals}

    def stats(self) -> SourceStats:
        """A new copy. Safe from any thread."""
        processed, entered = self.processed, self.entered
        stats = replace(self._counters, processed=processed, lines={}, zones={}, sinks={})
        stats.status, stats.message = self.status, self._full_message(self.message)
        stats.frames, stats.finished = entered + stats.skipped, self.finished and self.finalized
        if self.finalized:
            stats.failed = entered - processed
        stats.unwritten = self.unwritten
        if stats.unwritten and stats.status == "ok":
            lost = f"{stats.unwritten:,} records were lost to a full disk"
            stats.status, stats.message = "partial", self._full_message(lost)
        counts = self._counts()
        stats.geometry = [options.drawing for options in counts]
        for options, own in counts.items():
            getattr(stats, f"{options.KIND}s")[options.name] = own
        if self._sinks:
            self._sinks.stats(stats)
        return stats
