"""A worker: it answers its coordinator at once, and carries out the orders on other threads."""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .messages import (
    Command,
    DecoderDemand,
    Describe,
    Done,
    Event,
    Finish,
    LogRecord,
    Open,
    Opened,
    Refused,
    Stored,
    Take,
    portable,
)
from .shift import Shift

_STATUS_SECONDS = 0.5
# Past this, results that are sent back wait for the caller to take them.
_MAX_NEWS = 32
# How long libraries and plugins may take to end, after a stop and otherwise.
_HASTY_SECONDS, _LEAVING_SECONDS = 0.5, 20.0


class _Relay(logging.Handler):
    def __init__(self, post: Callable[[Event], None]) -> None:
        super().__init__()
        self._post = post

    def emit(self, record: logging.LogRecord) -> None:
        self._post(LogRecord(record.levelno, record.getMessage()))


class Worker:
    """It takes over the process: its log, its working folder and its end.

    Args:
        poll_seconds: How long `exchange` waits for news.
    """

    def __init__(self, poll_seconds: float) -> None:
        self._poll_seconds = poll_seconds
        self._changed = threading.Condition()
        self._news: list[Event] = []
        self._orders = queue.SimpleQueue[Open | Describe | Take]()
        self._shift: Shift | None = None
        self._status_due = 0.0
        self._is_done = self._is_stopped = False
        logger = logging.getLogger("videoinfer")
        logger.addHandler(_Relay(self._post))
        logger.setLevel(logging.INFO)
        logger.propagate = False
        threading.Thread(target=self._obey, name="orders", daemon=True).start()

    def exchange(self, orders: list[Command]) -> list[Event]:
        shift = self._shift
        for order in orders:
            if not isinstance(order, DecoderDemand | Stored | Finish):
                self._orders.put(order)
            elif shift and isinstance(order, Finish):
                self._is_stopped |= order.at_once
                shift.finish(at_once=order.at_once)
            elif shift and isinstance(order, DecoderDemand):
                shift.share_decoders(order.count)
            elif shift:
                shift.stored.release()
        with self._changed:
            self._changed.wait_for(lambda: self._news, self._poll_seconds)
            news, self._news = self._news, []
            is_done = self._is_done
            self._changed.notify_all()
        if shift and not is_done and time.monotonic() > self._status_due:
            self._status_due = time.monotonic() + _STATUS_SECONDS
            news += shift.status()
        return news

    def _post(self, news: Event, *, may_wait: bool = False) -> None:
        with self._changed:
            if may_wait:
                self._changed.wait_for(lambda: len(self._news) < _MAX_NEWS or self._is_stopped)
            self._is_done |= isinstance(news, Done)
            self._news.append(news)
            self._changed.notify_all()

    def _obey(self) -> None:
        while True:
            order: Any = self._orders.get()
            try:
                if isinstance(order, Open):
                    # A node may lack it, and then absolute paths serve all the same.
                    with suppress(OSError):
                        os.chdir(order.folder)
                    self._shift = Shift(order, self._post)
                    self._post(Opened())
                elif self._shift and isinstance(order, Describe):
                    self._post(self._shift.describe(order))
                elif self._shift:
                    self._shift.take(order)
            except BaseException as error:
                if self._shift and isinstance(order, Take):
                    self._shift.fail(error)
                else:
                    self._post(Refused(portable(error)))

    def leave(self) -> None:
        """The coordinator has gone. Returns only if the process may end as programs do."""
        if not (self._is_done and self._shift):
            # Another run may be about to take over its files.
            os._exit(1)
        seconds = _HASTY_SECONDS if self._is_stopped else _LEAVING_SECONDS
        timer = threading.Timer(seconds, os._exit, [0])
        timer.daemon = True
        timer.start()
        self._shift.close()
