from types import SimpleNamespace

import pytest

from videoinfer.graph.batch import Request
from videoinfer.runtime.batcher import Batcher


def test_background_rows_leave_the_other_streams_to_frames_and_are_not_starved():
    batcher = Batcher(iter(range(1000)).__next__)

    def add(name, rows, **options):
        settings = SimpleNamespace(batch_timeout_seconds=None)
        model = SimpleNamespace(name=name, batch_key=name, batch_size=1, settings=settings)
        batcher.add(Request(model, (1, 1), range(rows), (), 0, None, **options))

    add("index", 3, is_background=True)
    add("detector", 2, is_live=True)
    batches = [batcher.take(), batcher.take()]
    batcher.done(batches[0])
    batches += [batcher.take() for _ in range(3)]
    taken = [request.model.name for [(request, *_)] in batches]
    assert taken == ["index", "detector", "index", "detector", "index"]


class Device:
    """Streams on a clock of milliseconds, whose batches take `row_ticks` for each row."""

    def __init__(self, streams, batch_size, row_ticks=10, timeout=None):
        self.tick, self.streams, self.row_ticks = 0, streams, row_ticks
        self.batcher = Batcher(lambda: self.tick / 1000, streams)
        self.settings = SimpleNamespace(batch_timeout_seconds=timeout)
        self.batch_size, self.running, self.waits = batch_size, [], {True: [], False: []}

    def add(self, count, *, is_live, key="a", **options):
        model = SimpleNamespace(batch_key=key, batch_size=self.batch_size, settings=self.settings)
        for _ in range(count):
            request = Request(model, (1, 1), range(1), (), 0, None, is_live)
            (self.batcher.add if is_live else self.batcher.add_image)(request, **options)

    def take(self):
        """For each row of the next batch, whether it is a camera's."""
        parts = self.batcher.take(block=False) or []
        for request, *_ in parts:
            self.waits[request.is_live].append(self.tick - round(request.queued_at * 1000))
        if parts:
            self.running.append((self.tick + self.row_ticks * len(parts), parts))
        return [request.is_live for request, *_ in parts]

    def run(self, ticks):
        for _ in range(ticks):
            while len(self.running) < self.streams and self.take():
                pass
            self.tick += 1
            for item in [item for item in self.running if item[0] <= self.tick]:
                self.running.remove(item)
                self.batcher.done(item[1])


@pytest.mark.parametrize("key", ["a", "another model"])
@pytest.mark.parametrize(("streams", "longest_wait"), [(1, 10), (2, 0), (3, 0)])
def test_a_flood_of_images_holds_up_no_camera(streams, longest_wait, key):
    device = Device(streams, 1)
    device.add(1000, is_live=False, key=key)
    for _ in range(60):
        device.add(1, is_live=True)
        device.run(33)
    frames, images = device.waits[True], device.waits[False]
    assert len(frames) == 60 and max(frames) <= longest_wait
    # They have the rest of one stream, or all of the others.
    assert len(images) >= (198 * (streams - 1) or 198 - 60)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_overloaded_cameras_leave_images_a_fifth_of_a_stream(batch_size):
    device = Device(1, batch_size)
    device.add(1000, is_live=True)
    device.add(1000, is_live=False)
    device.run(2000)
    frames, images = len(device.waits[True]), len(device.waits[False])
    assert frames + images == 200 and 32 <= images <= 40


def test_images_fill_the_frames_batches_and_have_every_stream_once_those_stop():
    device = Device(2, 4, timeout=0)
    device.add(1, is_live=False)
    device.run(10)
    device.add(20, is_live=False)
    device.add(3, is_live=True)
    assert [device.take(), device.take()] == [[True, True, True, False], []]
    device.tick += 6000
    assert device.take() == [False] * 4


@pytest.mark.parametrize(("timeout", "waits"), [(None, [0, 4, 4]), (0.03, [30, 29, 29])])
def test_an_image_waits_only_for_others_that_run_or_for_the_models_own_timeout(timeout, waits):
    device = Device(3, 8, row_ticks=5, timeout=timeout)
    device.add(1, is_live=False)
    device.run(1)
    device.add(2, is_live=False)
    device.run(40)
    assert device.waits[False] == waits


def test_many_clients_images_wait_for_half_of_them_but_not_for_long():
    device = Device(3, 8, row_ticks=1)
    for _ in range(5):
        device.add(1, is_live=False, clients=8)
        device.run(2)
    device.run(40)
    assert device.waits[False] == [6, 4, 2, 0, pytest.approx(17, abs=1)]
