"""Runs the batches of all the models on one device."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Mapping

from ..devices.base import Device, Stream
from ..models.loaded import LoadedModel, errors_naming
from ..models.preprocess import join_rows
from ..models.tasks.base import Output, split_output
from ..stats import ModelStats
from ..util.threads import start_thread
from .batcher import Batcher, Slice
from .pool_sizes import PoolSizes


class InferencePool:
    """The threads that run the batches of all the models on one device.

    A thread borrows a stream for one batch, and gives it back before it moves the results on. So
    spare threads keep the streams busy without the GPU memory that more streams would take.
    """

    def __init__(
        self, device: Device, sizes: PoolSizes, stats: Mapping[LoadedModel, ModelStats]
    ) -> None:
        self.device = device
        self.batcher = Batcher(streams=sizes.streams)
        self.streams = [device.stream() for _ in range(sizes.streams)]
        self._stats, self._counting = stats, threading.Lock()
        self._free = queue.SimpleQueue[int]()
        self._busy_seconds = [0.0] * sizes.streams
        for index in range(sizes.streams):
            self._free.put(index)
        threads = sizes.streams + sizes.spare_threads
        self._threads = [start_thread("inference", self._work) for _ in range(threads)]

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
        # A call for each batch, so that an idle thread keeps no model or frame alive.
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
                if parts:
                    self.batcher.done(parts)
                self._free.put(index)
            lengths = [end - start for _, start, end in parts]
            outputs = split_output(output, lengths) if len(parts) > 1 else [output]
            for (request, start, _), own in zip(parts, outputs, strict=True):
                request.outputs[start] = own
                if request.is_done:
                    request.pictures = ()
                request.receiver.collect()
            # Only now, so that one source's slow rule keeps no other's outputs from it.
            for request, _, _ in parts:
                request.receiver.resume()
        except BaseException as error:
            for request, _, _ in parts or ():
                request.receiver.fail(error)
        return True

    def _run(self, index: int, parts: list[Slice]) -> Output:
        model, size = parts[0][0].model, parts[0][0].size
        rows = join_rows([request.rows[start:end] for request, start, end in parts])
        pictures = [item for request, start, end in parts for item in request.pictures[start:end]]
        models = [request.model for request, start, end in parts for _ in range(start, end)]
        stream = self._lock_a_stream(index)
        try:
            started = time.monotonic()
            with self.device.activate(), errors_naming(model.file):
                output = model.run(stream, pictures, rows, size, models)
            seconds = time.monotonic() - started
        finally:
            stream.lock.release()
        self._busy_seconds[index] += seconds
        self._count(models, f"{size[1]}x{size[0]}", seconds)
        return output

    def _count(self, models: list[LoadedModel], size: str, seconds: float) -> None:
        """A batch counts for each model that has rows in it, with their share of its time."""
        with self._counting:
            for model, images in Counter(models).items():
                stats = self._stats[model]
                stats.batches += 1
                stats.images += images
                stats.batch_seconds += seconds * images / len(models)
                if size not in stats.input_sizes:
                    stats.input_sizes = [*stats.input_sizes, size]

    def _lock_a_stream(self, index: int) -> Stream:
        """Its own, unless a model that is loading has that, which may take seconds."""
        while not self.streams[index].lock.acquire(timeout=0.002):
            index = (index + 1) % len(self.streams)
        return self.streams[index]
