"""The package's own threads, and the pool on which sources take turns."""

import queue
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext

_own = weakref.WeakSet[threading.Thread]()


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    """A daemon thread of the package. Its name is only for debuggers and profilers."""
    thread = threading.Thread(target=target, args=arguments, name=f"videoinfer-{name}", daemon=True)
    _own.add(thread)
    thread.start()
    return thread


def executor(name: str, threads: int) -> ThreadPoolExecutor:
    """An executor whose threads count as the package's own."""
    return ThreadPoolExecutor(
        threads, f"videoinfer-{name}", lambda: _own.add(threading.current_thread())
    )


def is_own_thread(thread: threading.Thread | None = None) -> bool:
    """Whether the package started that thread, or by default the calling one."""
    return (thread or threading.current_thread()) in _own


class PoolTask(ABC):
    """Work for one source that a `SourcePool` does in short turns, on one thread at a time."""

    def __init__(self, pool: "SourcePool") -> None:
        self._pool = pool
        self._woken = False
        # Held until `start`, from when a turn is queued until it is over, and after the last.
        self._busy = threading.Lock()
        self._busy.acquire()

    def start(self) -> bool:
        """Join the pool, and ask for a first turn. False if the pool has stopped."""
        if not self._pool.add(self):
            return False
        self._busy.release()
        self.wake()
        return True

    def wake(self) -> None:
        """Ask for a turn, from any thread. It never waits."""
        self._woken = True
        while self._woken and self._busy.acquire(blocking=False):
            self._woken = False
            if self.is_ready():
                self._pool.schedule(self)
                return
            self._busy.release()

    def run_turn(self) -> None:
        self._woken = False
        if not self.take_turn():
            self._pool.remove(self)
            return
        self._busy.release()
        if self._woken or self.has_more():
            self.wake()

    @abstractmethod
    def take_turn(self) -> bool:
        """Do a short piece of work. False if that was the last."""

    def is_ready(self) -> bool:
        """Whether a turn would be of use now. Never called during one."""
        return True

    def has_more(self) -> bool:
        """After a turn: whether to ask for another, although nothing has called `wake`."""
        return True


class SourcePool:
    """A bounded number of threads that give tasks their turns, first come first served.

    It starts as many threads as it has tasks at once, up to the limit. Thread-safe.
    Up to `turns_inside` waiting turns share one entry of `activate`, such as `Device.activate`.
    `on_stall` is told when it has tasks of which none wants a turn, and when that is over.

    Attributes:
        tasks: Those that have yet to take their last turn.
    """

    def __init__(
        self,
        name: str,
        max_threads: int,
        on_error: Callable[[BaseException], None],
        activate: Callable[[], AbstractContextManager[object]] = nullcontext,
        turns_inside: int = 1,
        on_stall: Callable[[bool], None] | None = None,
    ) -> None:
        self.tasks: set[PoolTask] = set()
        self._name, self._max_threads, self._on_error = name, max_threads, on_error
        self._activate, self._turns_inside = activate, turns_inside
        self._ready = queue.SimpleQueue[PoolTask | None]()
        self.schedule: Callable[[PoolTask], None] = self._ready.put
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._closed = self._stopped = False
        self._on_stall, self._working = on_stall, 0

    @property
    def waiting(self) -> int:
        """How many tasks wait for a thread."""
        return self._ready.qsize()

    def add(self, task: PoolTask) -> bool:
        with self._changed:
            if self._closed:
                return False
            self.tasks.add(task)
            if len(self._threads) < min(len(self.tasks), self._max_threads):
                self._threads.append(start_thread(self._name, self._work))
            return True

    def remove(self, task: PoolTask) -> None:
        with self._changed:
            self.tasks.discard(task)
            self._changed.notify_all()

    def drain(self, hurry: Callable[[PoolTask], None]) -> None:
        """Take no new task, call `hurry` on each, and wait until all have had their last turn."""
        with self._changed:
            self._closed, tasks = True, list(self.tasks)
        for task in tasks:
            hurry(task)
        with self._changed:
            self._changed.wait_for(lambda: not self.tasks)

    def stop(self) -> None:
        """Begin no further turn."""
        with self._changed:
            self._closed = self._stopped = True
            for _ in self._threads:
                self._ready.put(None)

    def close(self) -> None:
        """Stop, and wait for the turns that are under way."""
        self.stop()
        for thread in self._threads:
            thread.join()
        self._threads = []
        self.tasks.clear()
        while not self._ready.empty():
            self._ready.get()

    def _work(self) -> None:
        # A call for each turn, so that an idle thread keeps no source alive.
        while self._serve():
            pass

    def _serve(self) -> bool:
        task = self._ready.get()
        if task is None or self._stopped:
            return False
        self._count_working(1)
        try:
            with self._activate():
                task.run_turn()
                for _ in range(self._turns_inside - 1):
                    try:
                        task = self._ready.get_nowait()
                    except queue.Empty:
                        break
                    if task is None or self._stopped:
                        return False
                    task.run_turn()
        except BaseException as error:
            self._on_error(error)
            if task:
                self.remove(task)
        self._count_working(-1)
        return True

    def _count_working(self, more: int) -> None:
        if self._on_stall:
            with self._changed:
                self._working += more
                self._on_stall(not self._working and bool(self.tasks) and self._ready.empty())
