"""One limit on login attempts for all workers: each asks its coordinator's `LoginLimiter`s."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache
from itertools import count
from typing import ClassVar, Literal

from ...media.decode.live.login import LoginLimiter
from ...media.decode.live.packets import LiveTimeouts
from ...runtime.core import MAX_LIVE_SOURCES
from . import messages as m

_Step = Literal["waiting", "connected", "refused", "failed", "disconnected"]
# A limiter lasts only while it is held, and its refusals must outlast attempts and workers.
_limiter = lru_cache(MAX_LIVE_SOURCES)(LoginLimiter.of)


class LoginStep(m.Event):
    """How far a camera's attempt has come. One that is `waiting` gets a `LoginTurn`."""

    url: str
    timeouts: LiveTimeouts
    step: _Step
    number: int = 0


class LoginTurn(m.Command):
    """Whether the attempt of that number may be made."""

    number: int
    is_granted: bool


class RemoteLimiter(LoginLimiter):
    """A camera's limiter in a worker, which leaves every decision to the coordinator."""

    _numbers: ClassVar = count()
    _asked: ClassVar[dict[int, Future[bool]]] = {}

    def __init__(self, post: Callable[[m.Event], None], url: str, timeouts: LiveTimeouts) -> None:
        super().__init__(timeouts)
        self._post, self._url = post, url

    @classmethod
    def answer(cls, turn: LoginTurn) -> None:
        cls._asked.pop(turn.number).set_result(turn.is_granted)

    def _tell(self, step: _Step, number: int = 0) -> None:
        self._post(LoginStep(self._url, self._timeouts, step, number))

    def begin_attempt(self, stopped: threading.Event) -> bool:
        number, turn = next(self._numbers), Future[bool]()
        self._asked[number] = turn
        self._tell("waiting", number)
        if turn.result() and stopped.is_set():
            self._tell("failed")
            return False
        return turn.result()

    def end_attempt(self, *, connected: bool, refused: bool) -> None:
        self._tell("connected" if connected else "refused" if refused else "failed")

    def disconnect(self) -> None:
        self._tell("disconnected")


class WorkerLogins:
    """The attempts and connections of one worker's cameras, in the coordinator."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[LoginLimiter, float]] = {}
        self._trying: list[LoginLimiter] = []
        self._connected: list[LoginLimiter] = []

    def note(self, event: LoginStep) -> None:
        limiter, step = _limiter(event.url, event.timeouts), event.step
        if step == "waiting":
            self._waiting[event.number] = limiter, time.monotonic()
        elif step == "disconnected":
            self._connected.remove(limiter)
            limiter.disconnect()
        else:
            self._trying.remove(limiter)
            self._connected += [limiter] * (step == "connected")
            limiter.end_attempt(connected=step == "connected", refused=step == "refused")

    def turns(self) -> list[LoginTurn]:
        """For those that need wait no longer."""
        turns = []
        for number, (limiter, since) in list(self._waiting.items()):
            if (is_granted := limiter.take_turn(since)) is not None:
                del self._waiting[number]
                self._trying += [limiter] * is_granted
                turns.append(LoginTurn(number, is_granted))
        return turns

    def release(self) -> None:
        """The worker has gone."""
        self._waiting.clear()
        while self._trying:
            self._trying.pop().end_attempt(connected=False, refused=False)
        while self._connected:
            self._connected.pop().disconnect()
