"""Runs a server's searches in a process of their own.

There they have a lower priority than the cameras and share no GIL with them. And a model that
crashes, or takes more memory than there is, ends only that process.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import Popen
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ..errors import SettingsError
from ..util.options import unknown
from ..util.process import describe_exit, end_with_parent, start_helper
from ..util.threads import executor
from .errors import HttpError, explain

if TYPE_CHECKING:
    from ..retrieval.hit import Hit
    from ..retrieval.searcher import Searcher

_NICENESS = 5
# The first may have to download and export its model.
_TIMEOUT_SECONDS = 900

Question = Callable[["Searcher"], object]


class SearchProcess:
    """Has a `Searcher` answer one question at a time. It starts at need, also after a crash."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._pool = executor("search", 1)
        self._helper: tuple[Popen[bytes], Connection] | None = None
        self._lock, self._is_stopped = threading.Lock(), False

    def submit(self, question: Question) -> Future[object]:
        """`question` is a `find_` function below. The future fails only with an HttpError."""
        return self._pool.submit(self._ask, question)

    def _started(self) -> tuple[Popen[bytes], Connection]:
        with self._lock:
            if self._is_stopped:
                raise HttpError(503, "the server is stopping")
            if self._helper and self._helper[0].poll() is None:
                return self._helper
            if self._helper:
                self._helper[1].close()
            self._helper = start_helper(_serve)
            return self._helper

    def _ask(self, question: Question) -> object:
        try:
            process, connection = self._started()
        except OSError as error:
            raise HttpError(503, f"the search cannot start: {error.strerror}") from error
        # Sending a picture to a process that hangs would block too.
        watchdog = threading.Timer(_TIMEOUT_SECONDS, process.kill)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        watchdog.start()
        try:
            connection.send((self._folder, question))
            answer = connection.recv()
        except (EOFError, OSError):
            process.kill()
            ending = describe_exit(process.wait())
            cause = ending if time.monotonic() < deadline else "it took too long"
            raise HttpError(503, f"the search was cut short ({cause}). Try again.") from None
        finally:
            watchdog.cancel()
        if isinstance(answer, HttpError):
            raise answer
        return answer

    def stop(self) -> None:
        """End the process. Every question fails from now on."""
        with self._lock:
            self._is_stopped = True
        if self._helper:
            self._helper[0].kill()

    def close(self) -> None:
        self.stop()
        self._pool.shutdown()
        if self._helper:
            self._helper[0].wait()
            self._helper[1].close()


def _serve(connection: Connection) -> None:
    os.nice(_NICENESS)
    end_with_parent(connection)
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


def find_hits(
    searcher: "Searcher", text: str | None, like: str | bytes | None, options: dict[str, Any]
) -> dict[str, Any]:
    """`like` is a hit's id or an image file's content."""
    from .images import image_errors

    # The searcher would take any other `like` or `model` for a file's path.
    original = _known(searcher, like) if isinstance(like, str) else like
    if not (names := dict.fromkeys(own.name for own in searcher.models())):
        return {"hits": []}
    if (model := options["model"]) and model not in names:
        raise HttpError(422, unknown("model", model[:200], names))
    notes: list[str] = []
    with image_errors():
        hits = searcher.search(text, like=original, note=notes.append, **options)
    return {"hits": [_served(searcher, hit) for hit in hits]} | ({"notes": notes} if notes else {})


def find_appearances(searcher: "Searcher", id: str) -> dict[str, Any]:
    hits = searcher.appearances(_known(searcher, id))
    return {"hits": [_served(searcher, hit) for hit in hits]}


def find_entry(searcher: "Searcher", source: str, track_id: int, wall_time: float | None) -> "Hit":
    if not (hit := searcher.entry(source, track_id, wall_time)):
        raise HttpError(404, "that track is not in the index")
    return _served(searcher, hit)


def _served(searcher: "Searcher", hit: "Hit") -> "Hit":
    """With its thumbnail as `GET /files` names it. Clients must not learn where the folder is."""
    below = (searcher.folder / hit.thumbnail).relative_to(searcher.folder)
    return replace(hit, thumbnail=below.as_posix())


def _known(searcher: "Searcher", id: str) -> "Hit":
    if not (hit := searcher.hit(id)):
        raise HttpError(404, "the index has no entry with that id. It may have expired.")
    return hit
