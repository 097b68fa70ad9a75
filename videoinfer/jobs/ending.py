"""How a job or a server ends: the summary is written, whatever went wrong before it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..errors import VideoInferError, describe_error
from ..runtime.scheduler import Scheduler
from ..runtime.source import STOPPED

# How long publishers may take over their last messages after a signal.
STOP_SECONDS = 0.7


def run_to_summary(
    scheduler: Scheduler, stages: Iterable[Callable[[], None]], write_summary: Callable[[], None]
) -> None:
    """Run every stage, even after one that fails, halt, write, and raise the first failure."""
    failure: Exception | None = None
    for stage in (*stages, scheduler.studio.close):
        try:
            stage()
        except Exception as error:
            failure = failure or error
    scheduler.halt(f"the run failed: {describe_error(failure)}" if failure else STOPPED)
    try:
        write_summary()
    except VideoInferError as error:
        failure = failure or error
    if failure:
        raise failure
