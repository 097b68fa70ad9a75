"""How many workers a job gets, and on which devices. See docs/reference/jobs.md."""

import math
from collections.abc import Sequence

from ...config import MAX_WORKERS
from ...devices.base import Device, cpu_count
from ...devices.gpu import GpuDevice
from ...runtime.pool_sizes import PoolSizes
from ...sources.spec import SourceSpec
from ..file_list import size_in_bytes

# The GIL holds one process to about half of what a large GPU's decoders give for HEVC.
_MAX_FOR_A_GPU = 3
_CORES_EACH = 5
# With less than this, a worker would still be starting when the others had finished.
_MIN_BYTES, _MIN_FILES = 256 * 2**20, 8
# Those bytes allow for loading so many models. More need more bytes in proportion.
_DEFAULT_MODELS = 16
_CAMERAS_EACH = 64
# What a process takes on a GPU before it loads anything, and what one hardware decoder takes.
_CONTEXT_BYTES, _DECODER_BYTES = 2**30, 70 * 2**20
_USABLE_SHARE = 0.9


def devices_meant(choice: str, opened: Device) -> list[str]:
    """A choice that gives no number means all of the GPUs."""
    if isinstance(opened, GpuDevice) and ":" not in choice:
        return [f"{opened.platform}:{index}" for index in range(opened.gpu_count)]
    return [opened.name]


def default_count(devices: Sequence[str], sources: Sequence[SourceSpec], *, encodes: bool) -> int:
    """Before memory is known. A CPU's engine and software encoders fill the cores by themselves."""
    if "cpu" in devices:
        return 1
    cameras = sum(source.is_live for source in sources)
    files = len(sources) - cameras
    max_each = 1 if encodes else min(_MAX_FOR_A_GPU, cpu_count() // len(devices) // _CORES_EACH)
    for_files = min(
        sum(map(size_in_bytes, sources)) // _MIN_BYTES,
        max(files // _MIN_FILES, min(files, len(devices))),
    )
    for_cameras = max(math.ceil(cameras / _CAMERAS_EACH), min(cameras, len(devices)))
    return min(len(devices) * max(max_each, 1), max(for_files, for_cameras, 1))


def workers_worth_loading(sources: Sequence[SourceSpec], gpus: int, models: int) -> int:
    """The most for each GPU, once the first worker has shown how many models there are."""
    if models <= _DEFAULT_MODELS or any(source.is_live for source in sources):
        return MAX_WORKERS
    min_bytes = _MIN_BYTES * models // _DEFAULT_MODELS
    return max(1, sum(map(size_in_bytes, sources)) // gpus // min_bytes)


def workers_that_fit(free_before: int, free_now: int, sizes: PoolSizes) -> int:
    """From a GPU's free bytes before and after one worker has loaded its models."""
    running = sizes.open_sources * (sizes.source_bytes + _DECODER_BYTES)
    each = _CONTEXT_BYTES + max(0, free_before - free_now) + running
    return max(1, int(_USABLE_SHARE * (free_before + _CONTEXT_BYTES) / each))
