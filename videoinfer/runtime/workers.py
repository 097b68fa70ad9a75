"""The fixed pool of threads that runs the batches of all the models on one device."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from ..devices.base import Device, Stream
from ..models.description import errors_naming
from ..models.loaded import LoadedModel
from ..models.rows import join_rows
from .batching import Batcher, Part

Tally = Callable[[LoadedModel, tuple[int, int], int], None]


class WorkerPool:
    """`tally` is told the model, input size and number of rows of each batch."""

    def __init__(self, device: Device, worker_count: int, tally: Tally) -> None:
        self.device = device
        self.batcher = Batcher()
        self.streams = [device.stream() for _ in range(worker_count)]
        self._tally = tally
        self._busy_seconds = [0.0] * worker_count
        self._threads = [
            threading.Thread(target=self._work, args=item, name="videoinfer-worker", daemon=True)
            for item in enumerate(self.streams)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def busy_seconds(self) -> float:
        """How long the average worker has spent on batches."""
        return sum(self._busy_seconds) / len(self._busy_seconds)

    @property
    def is_calling(self) -> bool:
        """Whether this is one of the pool's own threads, in a user's callback."""
        return threading.current_thread() in self._threads

    def close(self, *, discard: bool) -> None:
        self.batcher.close(discard=discard)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        with self.device.working():
            self.streams.clear()

    def _work(self, index: int, stream: Stream) -> None:
        while parts := self.batcher.take():
            started = time.monotonic()
            try:
                self._run(stream, parts)
            except BaseException as error:
                for request, _, _ in parts:
                    request.receiver.fail(error)
                del request
            self._busy_seconds[index] += time.monotonic() - started
            # An idle worker must not keep a model or its frames alive.
            del parts

    def _run(self, stream: Stream, parts: list[Part]) -> None:
        model, size = parts[0][0].model, parts[0][0].size
        rows = join_rows([request.rows[start:end] for request, start, end in parts])
        with stream.lock, self.device.working(), errors_naming(model.file):
            pictures = [
                item for request, start, end in parts for item in request.pictures[start:end]
            ]
            output = model.run(stream, pictures, rows, size)
            del pictures
        self._tally(model, size, len(rows))
        first = 0
        for request, start, end in parts:
            own = output if len(parts) == 1 else output[first : first + end - start]
            request.receiver.receive(request, start, own)
            first += end - start
