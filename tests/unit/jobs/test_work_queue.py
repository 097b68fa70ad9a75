"""Which worker gets which source, how many workers there are, and where."""

import os
import random

import pytest

from tests.fakes.emulated_gpu import EmulatedGpu
from videoinfer import DeviceError
from videoinfer.jobs.cluster import sizing
from videoinfer.jobs.cluster.launchers import ProcessLauncher, placement
from videoinfer.jobs.cluster.work_queue import WorkQueue
from videoinfer.jobs.file_list import longest_first
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.sources.spec import SourceSpec

MB, GB = 2**20, 2**30


def files(folder, sizes):
    """Sparse, so that they take no room."""
    sources = [SourceSpec(f"{index}", folder / f"{index}") for index in range(len(sizes))]
    for source, size in zip(sources, sizes, strict=True):
        source.location.touch()
        os.truncate(source.location, size)
    return sources


def cameras(count):
    return [SourceSpec(f"camera {index}", f"rtsp://127.0.0.1/{index}") for index in range(count)]


def names(sources):
    return "".join(source.name for source in sources)


def test_long_files_come_first_and_small_ones_keep_their_order(tmp_path):
    sources = [*files(tmp_path, [1, 5 * MB, 3, 9 * MB, 2]), SourceSpec("x", tmp_path / "missing")]
    assert names(longest_first(sources)) == "31024x"


def test_no_worker_gets_more_than_its_places_or_its_share(tmp_path):
    queue = WorkQueue(files(tmp_path, [GB] * 7))
    assert [names(queue.assign(slot, 16, 3)) for slot in range(3)] == ["012", "345", "6"]
    queue = WorkQueue(files(tmp_path, [GB] * 7))
    assert [names(queue.assign(0, 2, 1)) for _ in range(2)] == ["01", ""]
    queue.end(0, "1")
    assert names(queue.assign(0, 2, 1)) == "2"
    assert names(WorkQueue(files(tmp_path, [MB] * 7)).assign(0, 2, 1)) == "0123"
    queue = WorkQueue(cameras(5))
    assert [len(queue.assign(slot, 1, 2)) for slot in (0, 0, 1)] == [3, 0, 2]


def simulate(sources, seed, bad_frames, outside_kills):
    """Files of 20,000 frames. Gives the finished, the given up, and the deaths that each caused."""
    queue, chance = WorkQueue(sources), random.Random(seed)
    workers = [{} for _ in range(chance.randint(1, 3))]
    stored, finished, given_up, caused = {}, set(), set(), dict.fromkeys(bad_frames, 0)
    for _ in range(100_000):
        if not queue:
            return finished, given_up, caused
        reading = workers[slot := chance.randrange(len(workers))]
        reading |= {s.name: stored.get(s.name, 0) for s in queue.assign(slot, 4, len(workers))}
        queue.advance(slot, reading)
        if not reading:
            continue
        reading[name := chance.choice(sorted(reading))] += 500
        is_bad = reading[name] > bad_frames.get(name, 10**9)
        if is_bad or (outside_kills and len(reading) > 1 and chance.random() < 0.02):
            outside_kills -= not is_bad
            caused[name] = caused.get(name, 0) + is_bad
            given_up |= {source.name for source in queue.lose(slot)[1]}
            reading.clear()
        elif reading[name] >= 20_000:
            finished.add(name)
            queue.release(slot, name)
            del reading[name]
        elif chance.random() < 0.5:
            stored[name] = reading[name]
    raise AssertionError("the queue never emptied")


def test_only_the_files_that_kill_workers_are_given_up(tmp_path):
    sources = files(tmp_path, [GB] * 10)
    for seed in range(200):
        chance = random.Random(seed)
        bad = {s.name: chance.randrange(19_000) for s in chance.sample(sources, seed % 4)}
        finished, given_up, caused = simulate(sources, seed, bad, outside_kills=seed % 3)
        assert (given_up, finished) == (bad.keys(), {s.name for s in sources} - bad.keys()), seed
        assert all(1 <= caused[name] <= 3 for name in bad), seed


def test_a_file_that_was_read_but_not_stored_is_no_suspect(tmp_path):
    queue = WorkQueue(files(tmp_path, [GB] * 2))
    queue.assign(0, 1, 1)
    queue.end(0, "0")
    assert list(map(names, queue.lose(0))) == ["0", ""]
    assert names(queue.assign(0, 2, 1)) == "01"


def test_cameras_whose_workers_never_last_are_given_up():
    queue, lost = WorkQueue(cameras(1)), []
    while queue:
        assert queue.assign(0, 1, 1)
        lost.append(len(queue.lose(0)[1]))
    assert lost == [0, 0, 1]


@pytest.mark.parametrize(
    ("gpus", "cores", "sizes", "live", "encodes", "expected"),
    [
        (1, 16, [10 * MB] * 96, 0, False, 3),
        (1, 16, [10 * MB] * 96, 0, True, 1),
        (1, 4, [10 * MB] * 96, 0, False, 1),
        (1, 16, [MB] * 96, 0, False, 1),
        (1, 16, [MB // 4] * 600, 0, False, 2),
        (1, 16, [GB] * 4, 0, False, 1),
        (8, 128, [GB] * 4, 0, False, 4),
        (8, 128, [GB] * 500, 0, False, 24),
        (8, 8, [GB] * 500, 0, False, 8),
        (1, 16, [], 36, False, 1),
        (1, 16, [], 96, False, 3),
        (1, 16, [], 96, True, 1),
        (1, 16, [], 400, False, 6),
        (1, 8, [], 400, False, 3),
        (2, 16, [], 400, False, 6),
        (1, 16, [GB] * 96, 40, False, 3),
        (4, 64, [], 10, False, 4),
    ],
)
def test_the_usual_number_of_workers(
    tmp_path, monkeypatch, gpus, cores, sizes, live, encodes, expected
):
    monkeypatch.setattr(sizing, "cpu_count", lambda: cores)
    sources = files(tmp_path, sizes) + cameras(live)
    assert (
        sizing.default_count([f"cuda:{n}" for n in range(gpus)], sources, encodes=encodes)
        == expected
    )
    assert sizing.default_count(["cpu"], sources, encodes=encodes) == 1


def test_workers_are_dealt_over_the_gpus_that_were_meant():
    gpu = EmulatedGpu()
    gpu.gpu_count = 2
    assert sizing.devices_meant("cuda:0", gpu) == ["cuda:0"]
    assert ProcessLauncher(sizing.devices_meant("auto", gpu), 3).devices == [
        "cuda:0",
        "cuda:1",
        "cuda:0",
    ]


def test_each_copy_of_the_models_counts_against_memory():
    sizes = PoolSizes.for_device(EmulatedGpu())
    fitting = [sizing.workers_that_fit(23 * GB, (23 - own) * GB, sizes) for own in (1, 3, 20)]
    assert fitting == [3, 2, 1]


def test_cameras_count_against_memory_once_however_many_workers_share_them():
    sizes = PoolSizes.for_device(EmulatedGpu())
    fitting = [
        sizing.workers_that_fit(11 * GB, 10 * GB, sizes, cameras=cameras, has_files=False)
        for cameras in (0, 36, 72, 500)
    ]
    assert fitting == [5, 3, 2, 1]


def test_workers_keep_to_their_own_formats(tmp_path):
    sources = files(tmp_path, [0] * 80)
    for number, source in enumerate(sources):
        source.location.write_bytes(b"\0\0\1\x67" + bytes([number % 4] * 16))
    queue, held, formats = WorkQueue(sources), ([], []), ([], [])
    for turn in range(60):
        slot = turn % 2
        held[slot].extend(queue.assign(slot, 1, 2))
        formats[slot].append(int(name := held[slot].pop(0).name) % 4)
        queue.release(slot, name)
    assert [len(set(own)) for own in formats] == [2, 2] and not set(formats[0]) & set(formats[1])


@pytest.mark.parametrize(
    ("nodes", "device", "count", "expected"),
    [
        ([{"CPU": 32, "GPU": 4}, {"CPU": 8}], "auto", None, ("auto", 4, 8, 1, 1)),
        ([{"CPU": 32, "GPU": 4}], "cuda", 12, ("cuda", 12, 2, 0.3333, 1)),
        ([{"CPU": 32, "GPU": 4}, {"CPU": 12}], "cpu", None, ("cpu", 5, 8, None, 8)),
        ([{"CPU": 0}, {"CPU": 3}, {"CPU": 3}], "auto", 3, ("cpu", 3, 1, None, 1)),
        ([{"CPU": 1}, {"CPU": 1}], "auto", 4, ("cpu", 4, 1, None, 0.5)),
    ],
)
def test_what_is_asked_of_ray(nodes, device, count, expected):
    *shape, needs = placement(nodes, device, count)
    assert (*shape, needs.get("num_gpus"), needs["num_cpus"]) == expected


def test_a_cluster_without_the_device_is_refused():
    with pytest.raises(DeviceError, match="has no GPU"):
        placement([{"CPU": 4}], "cuda", None)


def test_a_file_goes_to_its_home_until_that_has_none_left(tmp_path):
    files = [SourceSpec(name, tmp_path / name) for name in "abcd"]
    queue = WorkQueue(files, {"a": 0, "b": 0, "c": 0, "d": 1})
    assert queue.assign(1, places=1, workers=2) == [files[3]]
    queue.release(1, "d")
    assert queue.assign(1, places=1, workers=2) == files[:2]
    assert queue.assign(0, places=1, workers=2) == [files[2]]


def test_a_camera_waits_for_its_home_until_that_is_dismissed():
    cameras = [SourceSpec(name, f"rtsp://127.0.0.1/{name}") for name in "abc"]
    queue = WorkQueue(cameras, {"a": 0, "b": 0, "c": 1})
    assert queue.assign(1, places=1, workers=2) == cameras[2:]
    assert queue.assign(0, places=1, workers=2) == cameras[:2]
    queue.lose(0)
    assert queue.assign(1, places=1, workers=1) == []
    queue.dismiss(0)
    assert {camera.name for camera in queue.assign(1, places=1, workers=1)} == {"a", "b"}
