"""Runs trials in another process, since a broken driver may crash, hang or print."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from ...errors import VideoInferError, describe_error

Trial = Callable[..., str]
# Whether it works, and what there is to say.
Outcome = tuple[bool, str]


def outcome_of(trial: Trial, *arguments: Any) -> Outcome:
    try:
        return True, trial(*arguments)
    except (VideoInferError, MemoryError) as error:
        return False, describe_error(error)
    except Exception as error:  # Whatever a vendor's library raises belongs in the report.
        return False, f"{type(error).__name__}: {error}"


class Isolation:
    """Gives each trial `folder`, which is also its cache, so that every engine is really built."""

    def __init__(self, folder: Path, seconds: float = 180) -> None:
        self._folder, self._seconds = folder, seconds
        self._pool: ProcessPoolExecutor | None = None

    def __call__(self, trial: Trial, *arguments: Any) -> Outcome:
        context = multiprocessing.get_context("spawn")
        self._pool = self._pool or ProcessPoolExecutor(1, context, _set_up, (self._folder,))
        try:
            return self._pool.submit(
                _timed, self._seconds, trial, self._folder, *arguments
            ).result()
        except BrokenProcessPool:
            self.close()
            return False, f"it crashed, or took over {self._seconds:g} s. Check its driver."

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.shutdown()


def _set_up(folder: Path) -> None:
    os.environ["VIDEOINFER_CACHE"] = str(folder)
    # Standard output is for the report alone.
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable()
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()


def _end_with_parent(folder: Path) -> None:
    """A parent that is killed cannot stop this process, which would keep the GPU."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _timed(seconds: float, trial: Trial, *arguments: Any) -> Outcome:
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        return outcome_of(trial, *arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()
