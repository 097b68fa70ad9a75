"""Open files and idle decoders keep to a GPU's memory, whatever the size of their frames."""

import shutil
import threading

import pytest

import videoinfer as vi
from tests.fakes.emulated_gpu import EmulatedGpu
from tests.fakes.nvdec import FakeNvdecPool
from tests.support.clips import Clip
from tests.support.decoders import rig_of
from tests.support.jobs import tuned
from tests.support.reading import opened, read_all
from videoinfer.jobs.cluster.sizing import workers_that_fit
from videoinfer.media.decode.hardware import memory
from videoinfer.media.decode.hardware.memory import MemoryBudget
from videoinfer.runtime import core
from videoinfer.runtime.file_queue import FileQueue
from videoinfer.runtime.pool_sizes import PoolSizes

GB = 2**30
SMALL, LARGE = Clip((160, 128), frames=20), Clip((640, 480), frames=20)


class MeteredPool(FakeNvdecPool):
    """Notes the most that its decoders have counted for at once, idle ones too."""

    def __init__(self, free):
        super().__init__()
        self.memory = MemoryBudget(free, 4, lambda frame_bytes: 8)
        self._capacity, self.opened, self.peak = 4, 0, 0

    def _open(self, wanted):
        self.opened += 1
        idle = sum(self.cost(format) for format, _ in list(self._idle))
        self.peak = max(self.peak, self._lent_bytes + idle)
        return super()._open(wanted)


@pytest.fixture(autouse=True)
def frames_alone(monkeypatch):
    """So that small clips cost as differently as large ones do."""
    monkeypatch.setattr(memory, "_FIXED_BYTES", 0)
    monkeypatch.setattr(memory, "_RESERVE_BYTES", 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    first = [SMALL.write(folder / "00.mp4"), LARGE.write(folder / "01.mp4")]
    for number in range(2, 24):
        shutil.copy(first[number % 2], folder / f"{number:02}.mp4")
    return folder


def run(folder, model, pool, monkeypatch):
    monkeypatch.setattr(PoolSizes, "for_device", tuned(open_sources=4, decode_threads=4))
    monkeypatch.setattr(core, "choose_decoders", lambda *given, **named: (pool, None))
    results = list(vi.run(folder, model=model))
    for path in folder.iterdir():
        clip = LARGE if int(path.stem) % 2 else SMALL
        clip.check([result for result in results if result.source == path.name])


@pytest.mark.parametrize("limit", [50_000_000, 27_000_000])
def test_a_folder_of_mixed_sizes_keeps_to_the_limit(folder, shapes_model, monkeypatch, limit):
    pool = MeteredPool(lambda: 2 * limit)
    run(folder, shapes_model, pool, monkeypatch)
    # A large one counts for 22 MB.
    assert limit - 23_000_000 < pool.peak <= limit == pool.memory.limit
    assert pool.lent == pool._lent_bytes == 0 and pool.packets >= 24 * 20


def test_with_room_a_folder_of_mixed_sizes_opens_few_decoders(folder, shapes_model, monkeypatch):
    run(folder, shapes_model, pool := MeteredPool(lambda: GB), monkeypatch)
    assert 2 <= pool.opened <= 8


def test_on_a_full_gpu_idle_decoders_go_first_and_then_software_takes_over(folder):
    pool = MeteredPool(lambda: GB)
    small, large = folder / "00.mp4", folder / "01.mp4"
    read_all(small, hardware=pool)
    pool.memory = MemoryBudget(lambda: 0 if pool._idle else GB, 4, lambda frame_bytes: 8)
    vars(pool.memory)["limit"] = GB
    with opened(large, hardware=pool) as reader:
        assert reader.decoder == "nvdec" and not pool._idle
    pool.memory = MemoryBudget(lambda: 1_000_000, 4, lambda frame_bytes: 8)
    with opened(large, hardware=pool) as reader:
        assert reader.decoder == "software" and "memory is nearly full" in reader.software_reason
    assert pool.lent == 0


class File:
    def __init__(self):
        self.woken = threading.Event()
        self.start, self.wake = lambda: True, self.woken.set


def test_files_get_memory_in_turn_and_one_always_runs():
    queue = FileQueue(4)
    huge, first, removed, second = files = [File() for _ in range(4)]
    for file in files:
        queue.add(file, None)
    granted = [queue.reserve(*own, 100) for own in zip(files, (900, 60, 60, 30), strict=True)]
    assert granted == [True, False, False, False]
    queue.close(huge)
    assert [file.woken.is_set() for file in files[1:]] == [True, False, False]
    queue.close(removed)
    assert second.woken.is_set() and not queue.awaits_memory(second)
    assert queue.reserve(first, 60, 100)


def test_the_first_file_starts_alone_and_the_next_are_of_all_formats(folder):
    queue, started = FileQueue(3), []
    for path in sorted(folder.iterdir(), key=lambda path: int(path.stem) % 2):
        file = File()
        file.start = lambda path=path: started.append(int(path.stem) % 2)
        queue.add(file, path)
    assert started == [0]
    queue.look_ahead()
    assert len(started) == 3 and set(started) == {0, 1}


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(704, 576), (1920, 1080), (3840, 2160)])
def test_a_decoders_frames_are_as_large_as_they_count_for(tmp_path, monkeypatch, size):
    path = Clip(size, frames=1).write(tmp_path / "video.mp4")
    with rig_of("nvdec", monkeypatch) as rig, rig.device.activate():
        with opened(path, hardware=rig.pool) as reader:
            [(_, picture)] = iter(reader.read, None)
        assert rig.pool._idle[0][0].frame_bytes == picture.pitches[0] * size[1] * 3 // 2


@pytest.mark.parametrize("card", [4, 8, 12, 24, 80])
@pytest.mark.parametrize("models", [0.5, 2])
def test_the_workers_of_a_gpu_fit_into_it_with_their_files(card, models):
    sizes, free = PoolSizes.for_device(EmulatedGpu()), (card - 1) * GB
    left = int(free - models * GB)
    limit = MemoryBudget(lambda: left, sizes.open_sources, sizes.credits).limit
    assert workers_that_fit(free, left, sizes) * (GB + models * GB + limit) <= 0.9 * card * GB
