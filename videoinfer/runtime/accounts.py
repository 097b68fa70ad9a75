"""The summary of a run."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from ..devices.base import Device
from .decoding import DecodePool
from .latency import Latencies
from .live_source import LiveSource
from .source import Source
from .store import ModelStore
from .studio import Studio

SUMMARY_FORMAT = 1
# A server that runs for years must not remember every source that it ever had.
_MAX_REMOVED = 100


class Accounts:
    def __init__(self) -> None:
        self.last_delivery: float | None = None
        self._created = time.monotonic()
        self._started: float | None = None
        self._removed: deque[Source] = deque()
        self._forgotten_frames = 0

    def start(self) -> None:
        self._started = self._started or time.monotonic()

    def retire(self, run: Source) -> None:
        self._removed.append(run)
        if len(self._removed) > _MAX_REMOVED:
            forgotten = self._removed.popleft()
            self._forgotten_frames += forgotten.processed - forgotten.processed_before

    def summary(
        self,
        current: list[Source],
        device: Device,
        store: ModelStore,
        files: DecodePool,
        studio: Studio,
    ) -> dict[str, Any]:
        runs = [*self._removed.copy(), *current]
        processed = sum(run.processed - run.processed_before for run in runs)
        processed += self._forgotten_frames
        started = self._started or self._created
        seconds = (self.last_delivery or started) - started
        latencies = Latencies.joined(run.latencies for run in runs if isinstance(run, LiveSource))
        models = store.report()
        stages = {
            "decode": files.reading_seconds,
            "inference": sum(model["batch_seconds"] for model in models.values()),
            "drawing": studio.drawing_seconds,
            "encoding": studio.encoding_seconds,
        }
        return {
            "format": SUMMARY_FORMAT,
            "device": {"name": device.name, "description": device.description},
            "models": models,
            "startup_seconds": round(started - self._created, 3),
            "seconds": round(seconds, 3),
            "processed": processed,
            "processed_per_second": round(processed / seconds, 1) if seconds else 0.0,
            "limited_by": _limiting_stage(runs, store, files, seconds) if processed else None,
            "stage_seconds": {stage: round(spent, 3) for stage, spent in stages.items()},
            "latency_seconds": latencies.report(),
            "copies": device.copies.totals(),
            "sources": {run.name: run.report() for run in runs},
        }


def _limiting_stage(
    runs: list[Source], store: ModelStore, files: DecodePool, seconds: float
) -> str:
    """Busy workers; else decoding, unless it was idle or stalled; else where frames waited."""
    if max(pool.busy_seconds for pool in store.pools.values()) > 0.9 * seconds:
        return "inference"
    if not files.reading_seconds:
        if not any(run.turned_away for run in runs):
            return "decode" if any(run.report()["dropped"] for run in runs) else "sources"
    elif files.reading_seconds > max(4 * files.stalled_seconds, seconds / 2):
        return "decode"
    after_models = sum(run.output_seconds for run in runs)
    if sum(run.inference_seconds for run in runs) >= after_models:
        return "inference"
    return "video" if sum(run.video_seconds for run in runs) > after_models / 2 else "output"
