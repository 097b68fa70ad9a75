"""One iterator of results for both `for` and `async for`.

Note [Steps that may wait]: results come from a generator that yields None before each step that may
wait or be slow, and that waits only briefly before it yields again. `async for` takes the other
steps on the event loop, and leaves these to a thread. So a result that is waiting costs no change
of thread, nothing is read ahead of the caller, and a close is never far off.
"""

import atexit
import queue
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from functools import partial
from inspect import GEN_CLOSED, getgeneratorstate
from typing import Any, Literal, Self, TypeVar

from ..results import Result

Steps = Generator[Result | None, None, None]
Outcome = TypeVar("Outcome")
_Calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]

# However many results are waiting, the event loop's other tasks get a turn this often.
_TURN_SECONDS = 0.005
_EXIT_SECONDS = 5


class ResultIterator(Generator[Result, None, None]):
    """A generator of results that is also an async iterator, and either kind of context manager.

    It is for one consumer at a time. A wait that is cancelled loses no result. It stops when it
    is closed or dropped.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        # The step that the thread was given, until its outcome has been taken.
        self._pending: Future[Result | Literal[False] | None] | None = None
        self._calls: _Calls | None = None
        self._may_wait, self._is_awaited, self._turn_due = True, False, 0.0

    def __next__(self) -> Result:
        self._may_wait = True
        result = None
        if self._pending:
            self._pending.exception()
            result = self._take_pending()
        while not result:
            result = next(self._steps)
        return result

    def send(self, value: None) -> Result:
        return next(self)

    def throw(self, *exception: Any) -> Result:
        if pending := self._pending:
            pending.exception()
        self._pending = None
        return self._steps.throw(*exception) or next(self)

    def close(self) -> None:
        """Stop the work, and return when it has stopped."""
        if self._calls:
            self._close_on_thread().result()
        else:
            self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        import asyncio

        if self._is_awaited:
            raise RuntimeError("another task is already waiting for the next result")
        self._is_awaited = True
        try:
            if time.monotonic() > self._turn_due and not self._may_wait:
                await asyncio.sleep(0)
                self._turn_due = time.monotonic() + _TURN_SECONDS
            while True:
                if self._may_wait or self._pending:
                    self._pending = self._pending or self._on_thread(partial(_step, self._steps))
                    await _done(self._pending)
                    self._turn_due = time.monotonic() + _TURN_SECONDS
                    result = self._take_pending()
                else:
                    result = _step(self._steps)
                self._may_wait = not result
                if result is False:
                    self._end_thread()
                    raise StopAsyncIteration
                if result:
                    return result
        finally:
            self._is_awaited = False
            # A cancelled task keeps this frame, which must not keep the work going.
            del self

    async def aclose(self) -> None:
        """As `close`, without holding up the event loop."""
        await _done(closed := self._close_on_thread())
        closed.result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        if self._calls:
            # It may be dropped on an event loop, so only the program's exit waits for its end.
            closed = self._close_on_thread()
            at_exit = atexit.register(partial(wait, [closed], _EXIT_SECONDS))
            closed.add_done_callback(lambda _: atexit.unregister(at_exit))

    def __repr__(self) -> str:
        return "<results: work starts when you iterate, with for, async for, next or list>"

    def _has_ended(self) -> bool:
        """Whether it has neither a result nor an exception left to give."""
        is_closed = getgeneratorstate(self._steps) == GEN_CLOSED
        return is_closed and not (self._pending and self._pending.exception())

    def _take_pending(self) -> Result | Literal[False] | None:
        pending, self._pending = self._pending, None
        if pending and pending.exception():
            self._end_thread()
        return pending.result() if pending else None

    def _on_thread(self, function: Callable[[], Outcome]) -> Future[Outcome]:
        if not self._calls:
            self._calls = queue.SimpleQueue()
            # Not `start_thread`: it stands in for the caller, and so may wait for a pipeline's end.
            name, given = "videoinfer-results", (self._calls,)
            threading.Thread(target=_serve, args=given, name=name, daemon=True).start()
        future = Future[Outcome]()
        self._calls.put((function, future))
        return future

    def _close_on_thread(self) -> Future[None]:
        closed = self._on_thread(self._steps.close)
        # Another task may be waiting, which must find the end and leave the steps to the thread.
        self._steps, self._pending = (None for _ in ()), None
        self._end_thread()
        return closed

    def _end_thread(self) -> None:
        if calls := self._calls:
            calls.put(None)
        self._calls = None


def _step(steps: Steps) -> Result | Literal[False] | None:
    """False at the end, since a future cannot carry StopIteration."""
    return next(steps, False)


async def _done(future: Future[Any]) -> None:
    """Unlike `wrap_future`, a cancellation leaves the future and its exception as they are."""
    import asyncio

    loop, done = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set))
    await done.wait()


def _serve(calls: _Calls) -> None:
    while call := calls.get():
        function, future = call
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        # So that a thread which waits holds no frame.
        del call, function, future
