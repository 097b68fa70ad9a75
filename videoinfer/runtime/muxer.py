"""Takes the decoded frames of all live sources into their graphs, a tick at a time."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Protocol
from weakref import WeakValueDictionary

from ..graph.executor import InFlight, MuxedExecutor
from ..util.threads import start_thread
from .admission import Admission, AdmissionController, Window
from .store import ModelStore

# The least time between ticks. A frame that comes after a longer pause has a tick at once.
TICK_SECONDS = 0.01


class MuxerInput(Protocol):
    """What the muxer asks of a live source, all on its own thread."""

    window: Window

    def offer(self, now: float) -> int | None:
        """How many of its frames could enter now. None if it has none, and need not be asked."""

    def accept(self, admission: Admission, now: float) -> InFlight | None:
        """Send so many to its graph. Gives their batch, if that is parked there to be muxed.

        It calls `notify` again if it has more.
        """

    def wake(self) -> None: ...


class StreamMuxer:
    """The thread that admits the frames which are due, and batches them across sources.

    See Note [Muxing].
    """

    def __init__(
        self,
        admission: AdmissionController,
        store: ModelStore,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._admission, self._store, self._on_error = admission, store, on_error
        self._waiting: dict[MuxerInput, None] = {}
        # Each lives for as long as a batch is in it.
        self._executors = WeakValueDictionary[Hashable, MuxedExecutor]()
        self._woken = threading.Event()
        self._thread: threading.Thread | None = None
        self._closed = False

    def start(self) -> None:
        self._thread = self._thread or start_thread("muxer", self._work)

    def notify(self, source: MuxerInput) -> None:
        """It has something to offer. Safe from any thread."""
        self._waiting[source] = None
        if not self._woken.is_set():
            self._woken.set()

    def stop(self) -> None:
        self._closed = True
        self._woken.set()

    def close(self) -> None:
        self.stop()
        if self._thread:
            self._thread.join()
        self._waiting.clear()
        for executor in list(self._executors.values()):
            executor.discard()

    def _work(self) -> None:
        try:
            while (self._waiting or self._woken.wait()) and not self._closed:
                started = time.monotonic()
                # Freeing a frame must not coincide with a CUDA graph capture.
                with self._store.device.activate():
                    self._tick(time.monotonic())
                time.sleep(max(0, started + TICK_SECONDS - time.monotonic()))
                self._woken.clear()
                if self._closed:
                    return
        except BaseException as error:
            self._on_error(error)

    def _tick(self, now: float) -> None:
        offers: dict[MuxerInput, int] = {}
        for source in list(self._waiting):
            # First, so that a frame which comes meanwhile puts it back.
            del self._waiting[source]
            if frames := source.offer(now):
                offers[source] = frames
            elif frames is not None:
                self._waiting[source] = None
        admitted = self._admission.admit({s.window: frames for s, frames in offers.items()})
        groups = defaultdict[Hashable, list[tuple[MuxerInput, InFlight]]](list)
        for source in offers:
            if not (admission := admitted.get(source.window)):
                self._waiting[source] = None
            elif item := source.accept(admission, now):
                groups[item.plan.mux_key, item.batch.format.key].append((source, item))
        for group in groups.values():
            self._enter(group)
        for pool in self._store.pools.values():
            pool.batcher.set_refusing(self._admission.is_refusing)

    def _enter(self, group: list[tuple[MuxerInput, InFlight]]) -> None:
        plan = group[0][1].plan
        if not (executor := self._executors.get(plan.mux_key)):
            executor = self._executors[plan.mux_key] = MuxedExecutor()
        # If a whole window went in as one batch, the device would stand idle when that came out.
        limit = max(plan.muxed_batch_size, self._admission.window / 4)
        start = frames = 0
        for end, (_, item) in enumerate(group, 1):
            frames += len(item.batch)
            if frames >= limit or end == len(group):
                if executor.enter([item for _, item in group[start:end]]):
                    for source, _ in group[start:end]:
                        source.wake()
                start, frames = end, 0
