"""How many workers a job gets, and on which devices. See docs/reference/jobs.md."""

import math
from collections.abc import Sequence

from ...config import MAX_WORKERS
from ...devices.base import Device, cpu_count
from ...devices.gpu import GpuDevice
from ...media.decode.hardware.memory import FULL_HD_BYTES, MemoryBudget, decoder_bytes
from ...runtime.pool_sizes import PoolSizes
from ...sources.discovery import is_still
from ...sources.spec import SourceSpec
from ..file_list import size_in_bytes

# The GIL holds one process to about half of what a large GPU's decoders give for HEVC.
_MAX_FOR_A_GPU = 3
_CORES_EACH = 5
# With less than this, a worker would still be starting when the others had finished.
_MIN_BYTES, _MIN_FILES = 256 * 2**20, 8
# Opening and closing a video costs a process about as much as reading this much of one.
_OPENING_BYTES = 2**20
# `_MIN_BYTES` allows for loading so many models. More need more bytes in proportion.
_DEFAULT_MODELS = 16
# A camera's frame costs the GIL more than a file's, and latency suffers long before it is full.
_CAMERAS_EACH, _MAX_FOR_CAMERAS, _CORES_FOR_CAMERAS = 36, 6, 2.5
# What a process takes on a GPU before it loads anything.
_CONTEXT_BYTES = 2**30
# A camera's size is not known before it connects. It seldom has more frames in flight than this.
_CAMERA_BYTES = decoder_bytes(FULL_HD_BYTES, frames=8)
_USABLE_SHARE = 0.9


def devices_meant(choice: str, opened: Device) -> list[str]:
    """A choice that gives no number means all of the GPUs."""
    if isinstance(opened, GpuDevice) and ":" not in choice:
        return opened.usable_gpus()
    return [opened.name]


def _work_bytes(sources: Sequence[SourceSpec]) -> int:
    files = [source for source in sources if not source.is_live]
    videos = sum(not is_still(file.first_file) for file in files)
    return sum(map(size_in_bytes, files)) + videos * _OPENING_BYTES


def default_count(devices: Sequence[str], sources: Sequence[SourceSpec], *, encodes: bool) -> int:
    """Before memory is known. A CPU's engine and software encoders fill the cores by themselves."""
    if "cpu" in devices:
        return 1
    cameras = sum(source.is_live for source in sources)
    files = len(sources) - cameras
    gpus = len(devices)

    def most(max_each: int, cores_each: float) -> int:
        each = 1 if encodes else min(max_each, int(cpu_count() / gpus / cores_each))
        return gpus * max(each, 1)

    for_files = min(
        _work_bytes(sources) // _MIN_BYTES,
        max(files // _MIN_FILES, min(files, gpus)),
        most(_MAX_FOR_A_GPU, _CORES_EACH),
    )
    for_cameras = max(math.ceil(cameras / _CAMERAS_EACH), min(cameras, gpus))
    return max(for_files, min(for_cameras, most(_MAX_FOR_CAMERAS, _CORES_FOR_CAMERAS)), 1)


def workers_worth_loading(sources: Sequence[SourceSpec], gpus: int, models: int) -> int:
    """The most for each GPU, once the first worker has shown how many models there are."""
    if models <= _DEFAULT_MODELS or any(source.is_live for source in sources):
        return MAX_WORKERS
    min_bytes = _MIN_BYTES * models // _DEFAULT_MODELS
    return max(1, _work_bytes(sources) // gpus // min_bytes)


def workers_that_fit(
    free_before: int, free_now: int, sizes: PoolSizes, *, cameras: int = 0, has_files: bool = True
) -> int:
    """From a GPU's free bytes before and after one worker has loaded its models.

    `cameras` are all of that GPU's, which take the same however they are shared out. A worker's
    files keep to its `MemoryBudget`, whatever their size.
    """
    budget = MemoryBudget(lambda: free_now, sizes.open_sources, sizes.credits)
    each = _CONTEXT_BYTES + max(0, free_before - free_now) + (budget.limit if has_files else 0)
    usable = _USABLE_SHARE * (free_before + _CONTEXT_BYTES) - cameras * _CAMERA_BYTES
    return max(1, int(usable / each))
