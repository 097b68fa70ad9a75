"""The summary of a run, and which stage limited its speed."""

import time
from collections import deque

from ..sinks.encoder_pool import EncoderPool
from ..stats import RunSummary
from .file_queue import FileQueue
from .live_source import LiveSource, latency_figures
from .source import Source
from .store import ModelStore

# A server that runs for years must not remember every source that it ever had.
_MAX_REMOVED = 100
# Cameras that lose no more than these shares of their frames are being kept up with.
_TOLERATED_IN_ALL, _TOLERATED_IN_ONE = 0.02, 0.1
# Even on an idle machine, a camera loses about so many frames as its decoder opens and as it stops.
_DROPS_PER_CONNECTION = 30


class SummaryBuilder:
    """Keeps a run's times and its removed sources, and sums up all its parts on request."""

    def __init__(self, store: ModelStore, files: FileQueue, encoders: EncoderPool) -> None:
        self._store, self._files, self._encoders = store, files, encoders
        self._created = time.monotonic()
        self._started: float | None = None
        self._removed: deque[Source] = deque()
        self._forgotten_frames = 0

    def start(self) -> None:
        self._started = self._started or time.monotonic()

    def retire(self, source: Source) -> None:
        self._removed.append(source)
        if len(self._removed) > _MAX_REMOVED:
            forgotten = self._removed.popleft()
            self._forgotten_frames += forgotten.processed - forgotten.processed_before

    def build(self, current: list[Source], last_delivery: float) -> RunSummary:
        sources, device = [*self._removed.copy(), *current], self._store.device
        processed = self._forgotten_frames + sum(s.processed - s.processed_before for s in sources)
        started = self._started or self._created
        seconds = (last_delivery or started) - started
        latencies = [source.latencies for source in sources if isinstance(source, LiveSource)]
        models = self._store.stats()
        stages = {
            "decode": self._files.reading_seconds,
            "inference": sum(model.batch_seconds for model in models.values()),
            "drawing": self._encoders.drawing_seconds,
            "encoding": self._encoders.encoding_seconds,
        }
        return RunSummary(
            device={"name": device.name, "description": device.description},
            models=models,
            limited_by=self._limiting_stage(sources, seconds) if processed else None,
            stage_seconds={stage: round(spent, 3) for stage, spent in stages.items()},
            latency_seconds=latency_figures(latencies),
            copies=device.copies.totals(),
            sources={source.name: source.stats() for source in sources},
        ).timed(started - self._created, seconds, processed)

    def _limiting_stage(self, sources: list[Source], seconds: float) -> str:
        """Busy streams; else decoding, unless it was idle or stalled; else where frames waited."""
        files = self._files
        cameras = [source for source in sources if isinstance(source, LiveSource)]
        if not files.reading_seconds and _keeps_up(cameras):
            return "sources"
        if max(pool.busy_seconds for pool in self._store.pools.values()) > 0.9 * seconds:
            return "inference"
        if not files.reading_seconds:
            if sum(map(_dropped_before_decoding, cameras)) > sum(c.refused for c in cameras):
                return "decode"
        elif files.reading_seconds > max(4 * files.stalled_seconds, seconds / 2):
            return "decode"
        after_models = sum(source.output_seconds for source in sources)
        if sum(source.inference_seconds for source in sources) >= after_models:
            return "inference"
        in_video = sum(source.video_seconds for source in sources)
        return "video" if in_video > after_models / 2 else "output"


def _keeps_up(cameras: list[LiveSource]) -> bool:
    dropped = [camera.refused + _dropped_before_decoding(camera) for camera in cameras]
    wanted = [
        camera.reader.sequencer.frames - camera.reader.sequencer.skipped for camera in cameras
    ]
    return sum(dropped) <= _TOLERATED_IN_ALL * sum(wanted) and all(
        own <= _TOLERATED_IN_ONE * frames for own, frames in zip(dropped, wanted, strict=True)
    )


def _dropped_before_decoding(camera: LiveSource) -> int:
    """Unlike `SourceStats.dropped`, without earlier runs and the frames in flight at the end."""
    reader = camera.reader
    return max(0, reader.sequencer.dropped - _DROPS_PER_CONNECTION * (1 + reader.reconnects))
