"""The real admission controller and batcher, between cameras and a device on a simulated clock."""

import heapq
import random
from collections import deque
from dataclasses import dataclass
from itertools import count, pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from videoinfer.graph.batch import Request
from videoinfer.media.decode.live.packets import MAX_DELAY_SECONDS
from videoinfer.runtime.admission import AdmissionController
from videoinfer.runtime.batcher import Batcher
from videoinfer.runtime.muxer import TICK_SECONDS

SECONDS, COUNTED_FROM = 10, 2


@dataclass(frozen=True)
class Workload:
    """A batch takes `launch` and `row` for each row, give or take a fifth, one batch at a time."""

    cameras: int
    models: int
    launch: float
    row: float
    batch_size: int = 32
    stages: int = 1
    timeout: float | None = None

    @property
    def capacity(self):
        """Frames a second with full batches."""
        return 1 / (self.launch / self.batch_size + self.row) / self.stages


def simulate(work, load, seed=0, **changes):
    """Frames a second as a share of the capacity, the delays, and each camera's frames."""
    work, chance = Workload(**vars(work) | changes), random.Random(seed)
    now, free_at, streams, events, order = 0.0, 0.0, 3, [], count()
    batcher, controller = Batcher(lambda: now), AdmissionController(streams)
    settings = SimpleNamespace(batch_timeout_seconds=work.timeout)
    cameras = {controller.source_window(): deque() for _ in range(work.cameras)}
    numbers = {window: number for number, window in enumerate(cameras)}
    period, delays, served = work.cameras / work.capacity / load, [], [0] * work.cameras

    def at(seconds, *call):
        heapq.heappush(events, (seconds, next(order), *call))

    def arrive(window):
        cameras[window].append(now)
        at(now + period * chance.uniform(0.9, 1.1), arrive, window)

    def submit(frames, depth):
        key = numbers[frames.window] % work.models, depth
        model = SimpleNamespace(batch_key=key, batch_size=work.batch_size, settings=settings)
        batcher.add(request := Request(model, (1, 1), frames.dues, (), depth, frames, is_live=True))
        at(request.deadline, lambda: None)

    def tick():
        for dues in cameras.values():
            while dues and now - dues[0] > MAX_DELAY_SECONDS:
                dues.popleft()
        waiting = {window: len(dues) for window, dues in cameras.items() if dues}
        for window, admission in controller.admit(waiting).items():
            dues = [cameras[window].popleft() for _ in range(admission.frames)]
            submit(SimpleNamespace(**locals(), entered=now, fixed=0), 0)
        batcher.set_refusing(controller.is_refusing)
        at(now + TICK_SECONDS, tick)

    def finish(parts):
        nonlocal streams
        streams += 1
        batcher.done(parts)
        for request, _, end in parts:
            if end < len(request.rows):
                continue
            frames = request.receiver
            frames.fixed += request.gather_seconds + request.run_seconds
            if request.depth + 1 < work.stages:
                submit(frames, request.depth + 1)
                continue
            controller.release(frames.window, frames.admission, now - frames.entered, frames.fixed)
            if now > COUNTED_FROM:
                delays.extend(now - due for due in frames.dues)
                served[numbers[frames.window]] += len(frames.dues)

    for window in cameras:
        at(chance.uniform(0, period), arrive, window)
    tick()
    while now < SECONDS:
        now, _, function, *arguments = heapq.heappop(events)
        function(*arguments)
        while streams and (parts := batcher.take(block=False)):
            streams -= 1
            seconds = work.launch + work.row * sum(end - start for _, start, end in parts)
            free_at = max(free_at, now) + seconds * chance.uniform(0.8, 1.2)
            at(free_at, finish, parts)
    return sum(served) / (SECONDS - COUNTED_FROM) / work.capacity, delays, served


ONE_MODEL = Workload(cameras=24, models=1, launch=0.003, row=0.0008)
CASCADES = Workload(cameras=24, models=6, launch=0.002, row=0.0005, stages=2)
TINY_BATCHES = Workload(cameras=24, models=24, launch=0.004, row=0.001, batch_size=8)
A_CPU = Workload(cameras=8, models=1, launch=0, row=0.02, batch_size=1)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("work", [ONE_MODEL, CASCADES, TINY_BATCHES, A_CPU])
def test_more_load_never_lowers_throughput(work, seed):
    runs = [simulate(work, load, seed) for load in (0.5, 1, 2, 4)]
    rates = [rate for rate, _, _ in runs]
    assert rates[0] == pytest.approx(0.5, rel=0.04)
    assert all(later > 0.96 * earlier for earlier, later in pairwise(rates)), rates
    assert min(rates[1:]) > 0.95, rates
    assert np.percentile(runs[0][1], 99) < 0.2
    for _, delays, served in runs:
        assert max(delays) < 0.8
        assert min(served) >= 0.75 * max(served)


@pytest.mark.parametrize("load", [0.5, 2])
@pytest.mark.parametrize("work", [ONE_MODEL, CASCADES, TINY_BATCHES])
def test_a_longer_timeout_never_lowers_throughput(work, load):
    runs = [simulate(work, load, timeout=timeout) for timeout in (0, 0.08, 1)]
    assert all(later[0] > 0.95 * earlier[0] for earlier, later in pairwise(runs))
    assert all(min(served) >= 0.75 * max(served) for _, _, served in runs)


def test_an_idle_device_makes_no_frame_wait_for_a_batch():
    _, delays, _ = simulate(ONE_MODEL, 0.03, cameras=1)
    assert max(delays) < TICK_SECONDS + 0.015


@pytest.mark.parametrize("stuck", [1, 3])
def test_sources_that_are_stuck_leave_room_for_the_others(stuck):
    controller = AdmissionController(min_size=3)
    waiting = {controller.source_window(): 5 for _ in range(stuck)}
    controller.admit(waiting)
    assert controller.inside == controller.window
    window = controller.source_window()
    for _ in range(15):
        if admission := controller.admit(waiting | {window: 4}).get(window):
            controller.release(window, admission, 0.02, 0.02)
    assert admission and admission.frames == 4


@pytest.mark.parametrize(("others", "streams"), [(0, 3), (3, 1)])
def test_a_slow_model_takes_only_its_source_s_share_of_the_streams(others, streams):
    controller = AdmissionController(min_size=3)
    slow, *fast = (controller.source_window() for _ in range(1 + others))
    controller.leave(controller.source_window())
    for _ in range(10):
        admission = controller.admit({slow: 20})[slow]
        for window, own in controller.admit(dict.fromkeys(fast, 1)).items():
            controller.release(window, own, 0.01, 0.01)
        controller.release(slow, admission, 0.7, 0.7)
    assert admission.frames == streams


def test_what_is_left_of_a_full_batch_keeps_its_earliest_deadline():
    now = 0.0
    batcher = Batcher(lambda: now)
    for rows, timeout in [(5, 10), (1, 0.1)]:
        settings = SimpleNamespace(batch_timeout_seconds=timeout)
        model = SimpleNamespace(batch_key="shared", batch_size=4, settings=settings)
        batcher.add(Request(model, (1, 1), range(rows), (), 0, None))
    assert batcher.take(block=False) and not batcher.take(block=False)
    now = 0.2
    assert [(start, end) for _, start, end in batcher.take(block=False)] == [(4, 5), (0, 1)]


def test_a_frame_that_needs_no_model_does_not_widen_the_window():
    controller = AdmissionController(min_size=2)
    window = controller.source_window()
    controller.release(window, controller.admit({window: 1})[window], 0.0001, 0)
    assert controller.admit({window: 100})[window].frames <= 4
