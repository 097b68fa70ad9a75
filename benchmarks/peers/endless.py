"""The rate of endless work in threads and processes, once all of them have warmed up."""

import multiprocessing
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

WARM_UP_FRAMES = 32
RAMP_UP_SECONDS = 1

# Given a thread's number among those of all processes, it yields how many more frames are done.
Work = Callable[[int], Iterator[int]]


def _serve(prepare: Callable[[], Work], process: int, threads: int, active, counts, errors) -> None:
    @contextmanager
    def reporting() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            errors.put(f"{error}\n{traceback.format_exc()}")

    def run(work: Work, thread: int) -> None:
        with reporting():
            for frames in work(thread):
                counts[thread] += frames
                while process >= active.value and counts[thread] >= WARM_UP_FRAMES:
                    time.sleep(0.05)

    with reporting():
        work = prepare()
        numbers = range(process * threads, (process + 1) * threads)
        running = [threading.Thread(target=run, args=(work, number)) for number in numbers]
        for thread in running:
            thread.start()
        for thread in running:
            thread.join()


def rates_by_processes(
    prepare: Callable[[], Work], process_counts: list[int], threads: int = 1, seconds: float = 4
) -> dict[int, float]:
    """Frames a second for each number of processes. Each process calls `prepare` once.

    All start together, and those that are not wanted yet sleep, so start-up is paid only once.
    """
    context, max_processes = multiprocessing.get_context("spawn"), max(process_counts)
    active, counts = context.RawValue("i", 0), context.RawArray("q", max_processes * threads)
    errors = context.SimpleQueue()
    processes = [
        context.Process(target=_serve, args=(prepare, index, threads, active, counts, errors))
        for index in range(max_processes)
    ]

    def wait(duration: float) -> None:
        time.sleep(duration)
        statuses = [process.exitcode for process in processes if not process.is_alive()]
        if not errors.empty():
            raise RuntimeError(errors.get())
        if statuses:
            raise RuntimeError(f"a process ended with status {statuses[0]}")

    rates = {}
    try:
        for process in processes:
            process.start()
        while min(counts) < WARM_UP_FRAMES:
            wait(0.2)
        for count in process_counts:
            active.value = count
            wait(RAMP_UP_SECONDS)
            before, started = sum(counts), time.perf_counter()
            wait(seconds)
            rates[count] = (sum(counts) - before) / (time.perf_counter() - started)
    finally:
        started_processes = [process for process in processes if process.pid]
        for process in started_processes:
            process.kill()
        # The next measurement needs the GPU to itself.
        for process in started_processes:
            process.join()
    return rates
