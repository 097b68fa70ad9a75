"""How a job or a server ends: the summary is written, whatever went wrong before it."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterable

from ..errors import VideoInferError, describe_error
from ..runtime.core import PipelineCore
from ..runtime.source import STOPPED
from ..sinks.output_dir import OutputDir

log = logging.getLogger(__name__)

# How long publishers may take over their last messages after a signal.
STOP_SECONDS = 0.7
# Likewise for the tables of the last files.
_TABLE_SECONDS = 0.5


def finish_tables(folder: OutputDir, is_stopped: Callable[[], bool]) -> None:
    deadline = math.inf

    def is_too_late() -> bool:
        nonlocal deadline
        if is_stopped():
            deadline = min(deadline, time.monotonic() + _TABLE_SECONDS)
        return time.monotonic() > deadline

    tables, folder.tables = folder.tables, None
    if tables and (unmade := tables.close(is_too_late)):
        log.warning(
            "There was no time for %d table(s). The next run with --parquet makes them.", unmade
        )


def run_to_summary(
    scheduler: PipelineCore, stages: Iterable[Callable[[], None]], write_summary: Callable[[], None]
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
