"""The fixed pool of threads that runs the batches of all the models on one device."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable

from ..devices.base import Device, Stream
from ..models.info import errors_naming
from ..models.loaded import LoadedModel
from ..models.roi_table import join_rows
from ..models.tasks.base import Output
from ..util.threads import start_thread
from .batching import Batcher, Part
from .pool_sizes import PoolSizes

Tally = Callable[[LoadedModel, tuple[int, int], int, float], None]


class InferencePool:
    """A thread borrows a stream for one batch, and gives it back before it moves the results on.

    So spare threads keep the streams busy without the GPU memory that more streams would take.
    `tally` is told the model, input size, number of rows and seconds of each batch.
    """

    def __init__(self, device: Device, tuning: PoolSizes, tally: Tally) -> None:
        self.device = device
        self.batcher = Batcher()
        self.streams = [device.stream() for _ in range(tuning.streams)]
        self._tally = tally
        self._free = queue.SimpleQueue[int]()
        self._busy_seconds = [0.0] * tuning.streams
        for index in range(tuning.streams):
            self._free.put(index)
        self._threads = [
            start_thread("inference", self._work)
            for _ in range(tuning.streams + tuning.spare_workers)
        ]

    @property
    def busy_seconds(self) -> float:
        """How long the average stream has spent on batches."""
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
        with self.device.activate():
            self.streams.clear()

    def _work(self) -> None:
        # A call for each batch, so that an idle worker keeps no model or frame alive.
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        index, parts = self._free.get(), None
        try:
            try:
                if (parts := self.batcher.take()) is None:
                    return False
                output = self._run(index, parts)
            finally:
                self._free.put(index)
            first = 0
            for request, start, end in parts:
                own = output if len(parts) == 1 else output[first : first + end - start]
                request.outputs[start] = own
                first += end - start
                if request.is_done:
                    request.pictures = ()
            # Only now, so that one source's slow rule keeps no other's outputs from it.
            for request, _, _ in parts:
                request.receiver.advance()
        except BaseException as error:
            for request, _, _ in parts or ():
                request.receiver.fail(error)
        return True

    def _run(self, index: int, parts: list[Part]) -> Output:
        model, size = parts[0][0].model, parts[0][0].size
        rows = join_rows([request.rows[start:end] for request, start, end in parts])
        pictures = [item for request, start, end in parts for item in request.pictures[start:end]]
        stream = self._lock_a_stream(index)
        try:
            started = time.monotonic()
            with self.device.activate(), errors_naming(model.file):
                output = model.run(stream, pictures, rows, size)
            seconds = time.monotonic() - started
        finally:
            stream.lock.release()
        self._busy_seconds[index] += seconds
        self._tally(model, size, len(rows), seconds)
        return output

    def _lock_a_stream(self, index: int) -> Stream:
        """Its own, unless a model that is loading has that, which may take seconds."""
        while not self.streams[index].lock.acquire(timeout=0.002):
            index = (index + 1) % len(self.streams)
        return self.streams[index]
