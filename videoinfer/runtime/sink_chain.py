"""Passes one source's results through the sinks that its graph asks for, in order."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import OutputError, UnreadableState, is_disk_full
from ..graph.batch import FrameBatch
from ..sinks import SINKS
from ..sinks.base import SinkContext, SinkSource, SourceSink
from ..sinks.checkpoint import Checkpoint
from ..stats import SourceStats
from ..util.threads import PoolTask, SourcePool

log = logging.getLogger(__name__)

Outputs = Mapping[type[SourceSink[Any]], Sequence[Any]]


class SinkChain(PoolTask):
    """The `SourceSink`s of one source. A batch waits here, with its credits, while one is busy.

    `deliver` takes each batch on from here, and then None for the end.
    """

    def __init__(
        self,
        source: SinkSource,
        context: SinkContext,
        pool: SourcePool,
        deliver: Callable[[FrameBatch | None], None],
        cancel: Callable[[str], None],
        start: Checkpoint | None,
    ) -> None:
        super().__init__(pool)
        self._source, self._context, self._start = source, context, start
        self._deliver, self._cancel = deliver, cancel
        self._sinks: list[SourceSink[Any]] = []
        self._outputs: Outputs | None = None
        self._lock = threading.Lock()
        self._waiting: deque[tuple[FrameBatch | None, Outputs]] = deque()
        self._has_failed = False
        self._is_ending = not self.start()

    def put(self, batch: FrameBatch | None, outputs: Outputs) -> None:
        """`outputs` are those of its graph. None is the end of the source."""
        with self._lock:
            if self._is_ending:
                return
            self._is_ending = batch is None
            if batch is None or self._waiting or batch.checkpoint or outputs is not self._outputs:
                self._enqueue(batch, outputs)
                return
            results, is_ignored = batch.results, True
            for sink in self._sinks:
                if not sink.ignores(results):
                    if sink.may_block(results):
                        self._enqueue(batch, outputs)
                        return
                    is_ignored = False
            if is_ignored and not (results.pictures or self._has_failed or self._context.closed):
                self._deliver(batch)
            else:
                self._pass_on(batch, outputs)

    def _enqueue(self, batch: FrameBatch | None, outputs: Outputs) -> None:
        self._waiting.append((batch, outputs))
        self.wake()

    def abandon(self) -> None:
        """End soon, once the context is closed."""
        for sink in self._sinks:
            sink.interrupt()
        self.put(None, {})

    def is_ready(self) -> bool:
        """Whether any batch is waiting here."""
        return bool(self._waiting)

    def take_turn(self) -> bool:
        batch, outputs = self._waiting[0]
        self._pass_on(batch, outputs)
        self._waiting.popleft()
        return batch is not None

    def _pass_on(self, batch: FrameBatch | None, outputs: Outputs) -> None:
        source, context = self._source, self._context
        if not (context.closed or self._has_failed or (batch is not None and source.finalized)):
            self._guarded(self._write, batch, outputs)
        if batch is None:
            for sink in self._sinks:
                self._guarded(sink.close)
        elif batch.results.pictures:
            # Freeing the last frame of a closed decoder would abort a CUDA graph capture.
            with context.device.activate():
                batch.results.pictures = ()
        # After a stop, a checkpoint or an end would claim results that some sink has not had.
        if not context.closed and (source.finalized or not self._has_failed):
            self._deliver(batch)

    def _write(self, batch: FrameBatch | None, outputs: Outputs) -> None:
        source = self._source
        if outputs is not self._outputs and (batch is not None or self._start):
            self._configure(outputs)
        for sink in self._sinks:
            if batch is None:
                sink.end(source)
                continue
            sink.write(source, batch.results)
            if batch.checkpoint and not (self._context.closed or source.finalized):
                sink.checkpoint(source, batch.checkpoint)

    def _configure(self, outputs: Outputs) -> None:
        self._outputs, had = outputs, {type(sink) for sink in self._sinks}
        new = [kind(self._source, self._context) for kind in outputs if kind not in had]
        self._sinks = sorted([*self._sinks, *new], key=lambda sink: SINKS.index(type(sink)))
        start, self._start = self._start, None
        for sink in self._sinks:
            sink.configure(outputs.get(type(sink), ()))
            if start:
                sink.restore(self._source, start)

    def _guarded(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except BaseException as error:
            self._has_failed = True
            if isinstance(error, OutputError | UnreadableState) and not is_disk_full(error):
                log.warning("%s: %s", self._source.name, error)
                self._cancel(str(error))
            else:
                self._context.on_error(error)

    def stats(self, stats: SourceStats) -> None:
        for sink in self._sinks:
            sink.stats(stats)
