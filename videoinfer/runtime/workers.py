"""The models of a pipeline, and the fixed pool of threads that runs their batches."""

from __future__ import annotations

import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any

from ..devices.base import Device, Stream
from ..engines import engine_candidates
from ..models.description import errors_naming
from ..models.detector import Detector
from ..models.loading import load_detector
from ..models.settings import ModelSpec
from ..results import Objects
from .batching import Batcher, Request
from .tuning import Tuning


@dataclass
class _Usage:
    batches: int = 0
    frames_by_size: Counter[tuple[int, int]] = field(default_factory=Counter)


class InferencePool:
    def __init__(self, device: Device, engine_choice: str, tuning: Tuning) -> None:
        engine_candidates(engine_choice, device)
        self.batcher = Batcher()
        self._device = device
        self._engine_choice = engine_choice
        self._engine_threads = tuning.engine_threads
        self._loading = threading.Lock()
        self._detectors: dict[ModelSpec, Detector] = {}
        self._counting = threading.Lock()
        self._usage: dict[Detector, _Usage] = {}
        self._busy_seconds = 0.0
        self._worker_count = tuning.workers
        self._final_report: dict[str, Any] | None = None
        self._streams = [device.stream() for _ in range(tuning.workers)]
        self._threads = [
            threading.Thread(
                target=self._work, args=(stream,), name="videoinfer-worker", daemon=True
            )
            for stream in self._streams
        ]
        for thread in self._threads:
            thread.start()

    def load(self, spec: ModelSpec) -> Detector:
        """The detector for a description, loaded on first use and ready on every worker."""
        with self._loading:
            if spec not in self._detectors:
                first = self._streams[0]
                with first.lock, self._device.working():
                    detector = load_detector(
                        spec, self._device, first, self._engine_choice, self._engine_threads
                    )
                for stream in self._streams:
                    with stream.lock, self._device.working(), errors_naming(spec.file):
                        detector.prepare(stream, detector.description.sizes.usual)
                with self._counting:
                    taken, stem = {other.name for other in self._usage}, detector.name
                    names = (stem, *(f"{stem}~{number}" for number in range(2, len(taken) + 2)))
                    detector.name = next(name for name in names if name not in taken)
                    self._usage[detector] = _Usage()
                self._detectors[spec] = detector
            return self._detectors[spec]

    @property
    def busy_seconds(self) -> float:
        """How long the average worker has spent on batches."""
        return self._busy_seconds / self._worker_count

    def report(self) -> dict[str, Any]:
        """Each model's part of the summary."""
        with self._counting:
            if self._final_report is not None:
                return self._final_report
            return {
                detector.name: {
                    "file": detector.file,
                    "engine": detector.engine.name,
                    "precision": detector.engine.precision,
                    "head": detector.description.settings.head,
                    "batch_size": detector.batch_size,
                    "batches": usage.batches,
                    "frames": usage.frames_by_size.total(),
                    "input_sizes": [f"{width}x{height}" for height, width in usage.frames_by_size],
                }
                for detector, usage in self._usage.items()
            }

    def close(self, *, discard: bool) -> None:
        """Stop the workers and free the models."""
        self.batcher.close(discard=discard)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        self._final_report = self.report()
        with self._device.working():
            self._detectors.clear()
            self._usage.clear()
            self._streams.clear()

    def _work(self, stream: Stream) -> None:
        while batch := self.batcher.take():
            receivers = [
                (receiver, [request.ticket for request in requests])
                for receiver, requests in groupby(batch, attrgetter("receiver"))
            ]
            try:
                found, start = self._run(stream, batch), 0
                for receiver, tickets in receivers:
                    receiver.receive(tickets, found[start : start + len(tickets)])
                    start += len(tickets)
            except BaseException as error:
                for receiver, tickets in receivers:
                    receiver.fail(tickets, error)

    def _run(self, stream: Stream, batch: list[Request]) -> list[Objects]:
        detector = batch[0].detector
        started = time.monotonic()
        placements = [request.placement for request in batch]
        with stream.lock, self._device.working(), errors_naming(detector.file):
            found = detector.detect(stream, [request.picture for request in batch], placements)
            # The frames' memory returns to the decoders now, not when the next batch arrives.
            batch.clear()
        with self._counting:
            usage = self._usage[detector]
            usage.batches += 1
            self._busy_seconds += time.monotonic() - started
            usage.frames_by_size[placements[0].size] += len(placements)
        return found
