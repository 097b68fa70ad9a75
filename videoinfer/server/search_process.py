"""Runs a server's searches in a process of their own.

There they have a lower priority than the cameras and share no GIL with them. And a model that
crashes, or takes more memory than there is, ends only that process.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import Popen
from typing import TYPE_CHECKING, TypeVar

from ..errors import SettingsError
from ..util.process import describe_exit, start_helper
from ..util.threads import executor
from .errors import HttpError, explain

if TYPE_CHECKING:
    from ..retrieval.searcher import Searcher

_NICENESS = 5
# The first may have to download and export its model.
_TIMEOUT_SECONDS = 900

Answer = TypeVar("Answer")


class SearchProcess:
    """Has a `Searcher` answer one question at a time. It starts at need, also after a crash."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._pool = executor("search", 1)
        self._helper: tuple[Popen[bytes], Connection] | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def submit(self, question: Callable[["Searcher"], Answer]) -> Future[Answer]:
        """`question` is pickled. The future fails only with an HttpError."""
        return self._pool.submit(self._ask, question)

    def _started(self) -> tuple[Popen[bytes], Connection]:
        with self._lock:
            if self._is_closed:
                raise HttpError(503, "the server is stopping")
            if self._helper and self._helper[0].poll() is None:
                return self._helper
            if self._helper:
                self._helper[1].close()
            self._helper = start_helper(_serve)
            return self._helper

    def _ask(self, question: Callable[["Searcher"], Answer]) -> Answer:
        try:
            process, connection = self._started()
        except OSError as error:
            raise HttpError(503, f"the search cannot start: {error.strerror}") from error
        try:
            connection.send((self._folder, question))
            if not connection.poll(_TIMEOUT_SECONDS):
                raise TimeoutError
            answer: Answer | HttpError = connection.recv()
        except (EOFError, OSError) as error:
            process.kill()
            cause = describe_exit(process.wait())
            cause = "it took too long" if isinstance(error, TimeoutError) else cause
            raise HttpError(503, f"the search was cut short ({cause}). Try again.") from None
        if isinstance(answer, HttpError):
            raise answer
        return answer

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._helper:
            self._helper[0].kill()
        self._pool.shutdown(cancel_futures=True)
        if self._helper:
            self._helper[0].wait()
            self._helper[1].close()


def _serve(connection: Connection) -> None:
    os.nice(_NICENESS)
    from ..retrieval.searcher import Searcher

    searcher = None
    with suppress(EOFError, OSError):
        while True:
            folder, question = connection.recv()
            try:
                searcher = searcher or Searcher(folder)
                answer = question(searcher)
            except Exception as error:
                status = 422 if isinstance(error, SettingsError) else 500
                answer = HttpError(getattr(error, "status", status), explain(error))
            connection.send(answer)
