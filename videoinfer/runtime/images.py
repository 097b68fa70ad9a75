"""Single images, which share a model's batches with whatever else uses it."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future

from ..devices.base import Device
from ..errors import ModelError
from ..frames import HostPicture
from ..results import Result
from .blueprint import CompiledGraph
from .burst import FrameBatch
from .flow import GraphExecutor, Passage
from .plan import ExecutionPlan


def submit_image(
    blueprint: CompiledGraph, picture: HostPicture, device: Device, on_done: Callable[[], None]
) -> Future[Result]:
    """`on_done` is called on a worker's thread, just before the future gets its outcome."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def settle(outcome: Passage | BaseException | None) -> None:
        if future.done():
            return
        if isinstance(outcome, Passage):
            result = outcome.burst.records(0).result(0)
            outcome = ModelError(result.error) if result.error else None
        on_done()
        future.set_exception(outcome) if outcome else future.set_result(result)

    burst = FrameBatch("image", [0], [0.0], [device.adopt(picture)], device)
    GraphExecutor(settle, settle).enter(Passage(burst, ExecutionPlan(blueprint), time.monotonic()))
    return future
