"""Makes a Parquet table of each finished JSON Lines file, on a thread of its own."""

from __future__ import annotations

import logging
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..errors import OutputError, SettingsError
from ..sources.names import TABLE_ENDING
from ..util.threads import start_thread

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


def table_path(jsonl_path: Path) -> Path:
    return jsonl_path.with_suffix(TABLE_ENDING)


class ParquetSink:
    """
    Args:
        on_error: Called once, on its thread, when `close` has something to raise. No more tables
            are made after that.

    Raises:
        SettingsError: If pyarrow is not installed.
    """

    def __init__(self, on_error: Callable[[], None]) -> None:
        try:
            from ..sinks import parquet
        except ImportError as error:
            raise SettingsError(
                f"--parquet needs pyarrow ({error}). Install videoinfer with its [parquet] extra."
            ) from error
        self._parquet = parquet
        self._on_error = on_error
        self._error: Exception | None = None
        self._waiting = queue.SimpleQueue[Path | None]()
        self._unmade: set[Path] = set()
        self._giving_up = threading.Event()
        self._lock = threading.Lock()
        self._closed = False
        self._thread: threading.Thread | None = None

    def add(self, jsonl_path: Path) -> None:
        """Make its table, unless an up-to-date one is there. For any thread; it never waits."""
        with self._lock:
            if not self._thread and not self._closed:
                self._thread = start_thread("tables", self._work)
            self._waiting.put(jsonl_path)

    def close(self, stopped: Callable[[], bool]) -> int:
        """Wait for the tables, or until `stopped()`. Returns how many were left unmade.

        Raises:
            OutputError: If one could not be written.
        """
        with self._lock:
            self._closed = True
            self._waiting.put(None)
        while self._thread and self._thread.is_alive():
            self._thread.join(_POLL_SECONDS)
            if stopped():
                self._giving_up.set()
        if self._error:
            raise self._error
        return len(self._unmade)

    def _work(self) -> None:
        while path := self._waiting.get():
            try:
                # Once stopped, there is no time to open the tables of a large folder.
                done = _is_older_than_table(path) if self._giving_up.is_set() else self._make(path)
            except Exception as error:
                self._error = error
                self._on_error()
                return
            self._unmade.discard(path) if done else self._unmade.add(path)

    def _make(self, path: Path) -> bool:
        """False if it was stopped."""
        table = table_path(path)
        # Not a random name, so that the next run replaces what a crash has left.
        unfinished = table.with_name(f"{table.name}.part")
        try:
            with path.open("rb") as jsonl:
                size = os.fstat(jsonl.fileno()).st_size
                if _is_older_than_table(path) and self._parquet.is_table_of(table, size):
                    return True
                if not self._parquet.holds_records(jsonl):
                    log.warning("%s gets no table, since it does not start with a record", path)
                    return True
                if not self._parquet.write_table(jsonl, size, unfinished, self._giving_up.is_set):
                    return False
            with unfinished.open("r+b", buffering=0) as file:
                os.fsync(file.fileno())
            unfinished.replace(table)
        except OSError as error:
            # Old results may be cleared away while a server runs.
            if os.path.lexists(path):
                cause = os.strerror(error.errno) if error.errno else error
                raise OutputError(f"cannot write {table}: {cause}") from error
        except ValueError as error:
            raise OutputError(f"cannot write {table}: {path.name} is damaged ({error})") from error
        finally:
            with suppress(OSError):
                unfinished.unlink()
        return True


def _is_older_than_table(jsonl_path: Path) -> bool:
    try:
        return jsonl_path.stat().st_mtime_ns <= table_path(jsonl_path).stat().st_mtime_ns
    except OSError:
        return False
