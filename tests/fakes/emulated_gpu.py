"""A GPU made of host memory, which runs the real kernel sources through a C++ compiler."""

import ctypes
import functools
import hashlib
import itertools
import re
import struct
import subprocess
import threading
import uuid
from contextlib import nullcontext
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np

from videoinfer.devices.base import Tensor, host_tensor
from videoinfer.devices.gpu import GpuDevice, GpuStream, kernel_source

_handles = itertools.count(1)
_compiling = threading.Lock()
# Each kernel file takes a second to compile, so test processes share what they have built.
_BUILT = Path(__file__).parents[2] / "build/emulated-gpu"


def kernel_names(source):
    return re.findall(r"__global__ void (\w+)", source)


@functools.cache
def _library(file, half):
    source = kernel_source(file, half=half)
    exports = "".join(f"EXPORT({name})\n" for name in kernel_names(source))
    headers = ["cuda_on_cpu.h", "hopper_on_cpu.h"][: 1 + (file == "hopper")]
    header = "".join(Path(__file__).with_name(name).read_text() for name in headers)
    program = header + source + exports
    command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-xc++", "-"]
    # Or all libraries would share an inline function's `__shared__`, at the first one's size.
    command += ["-fno-gnu-unique", "-Wno-psabi"]
    key = hashlib.sha256(repr((command, program, half)).encode()).hexdigest()[:24]
    if not (target := _BUILT / f"{file}-{key}.so").exists():
        _BUILT.mkdir(parents=True, exist_ok=True)
        partial = _BUILT / uuid.uuid4().hex
        subprocess.run([*command, "-o", partial], input=program, text=True, check=True)
        partial.replace(target)
    return ctypes.CDLL(str(target)), "__syncthreads" in source


def _poisoned(size):
    return np.full(size, 0x7F, np.uint8)


class EmulatedStream(GpuStream):
    def __init__(self, device):
        super().__init__(device)
        self.handle = next(_handles)
        self._downloads = []
        self._mapped = {}

    def mapped(self, name, shape, dtype):
        """Kernels write a copy of it, so that the host sees nothing until it has waited."""
        host, shadow = (
            super().mapped(name, shape, dtype).host,
            self.scratch(f"shadow {name}", shape, dtype),
        )
        self._mapped[host.ctypes.data, host.nbytes] = host, shadow
        return replace(shadow, host=host)

    def clear(self, tensor):
        ctypes.memset(tensor.pointer, 0, tensor.nbytes)

    def copy(self, source, target, size):
        ctypes.memmove(target, source, size)

    def launch(self, kernel, grid, block, *arguments):
        with _compiling:
            library, barriers = _library(kernel.file, kernel.half)
        values = [
            np.array(np.uint64(item.pointer) if isinstance(item, Tensor) else item)
            for item in arguments
        ]
        shape = np.array([(*grid, 1, 1)[:3], (*block, 1, 1)[:3]], np.uint32)
        addresses = np.array([value.ctypes.data for value in values], np.uint64)
        sizes = np.array([value.nbytes for value in values], np.int32)
        launch = library[f"launch_{kernel.function}"]
        launch.restype = ctypes.c_bool
        assert launch(shape.ctypes, addresses.ctypes, sizes.ctypes, len(values), barriers), (
            f"wrong arguments for {kernel.function}"
        )

    def follow_pictures(self):
        pass

    def _queue_copy(self, source, target, size, *, to_host):
        if to_host:
            # As on a GPU, the host sees nothing until it has waited.
            self._downloads.append((target, ctypes.string_at(source, size)))
        else:
            ctypes.memmove(target, source, size)

    def wait(self):
        for target, content in self._downloads:
            ctypes.memmove(target, content, len(content))
        self._downloads.clear()
        for host, shadow in self._mapped.values():
            host[...] = shadow.array


def open_emulated(platform, index, copies):
    """In place of `devices._open_gpu`."""
    return EmulatedGpu(copies, platform or "cuda")


class EmulatedGpu(GpuDevice):
    description, pci_address = "emulated", "0000:03:00.0"
    # No machine has this many, so NVDEC refuses every stream.
    index = 999

    def __init__(self, copies=None, platform="cuda"):
        super().__init__(copies)
        self.platform, self.name = platform, f"{platform}:0"
        self.architecture = {"cuda": "8.9", "hip": "gfx1100"}[platform]
        self.processor_count = 24

    def allocate(self, size):
        return _poisoned(size)

    def zeros(self, shape, dtype):
        return host_tensor(np.zeros(shape, dtype))

    def allocate_host(self, kind, size):
        return _poisoned(size)

    def tensor(self, array):
        return host_tensor(array)

    def shared_tensor(self, host):
        return replace(host_tensor(host), host=host)

    def finish_callers_work(self):
        pass

    def stream(self):
        return EmulatedStream(self)

    def capturing(self):
        return nullcontext()

    def _store(self, array):
        return host_tensor(array.copy())

    def _load(self, pointer, target):
        ctypes.memmove(target.ctypes.data, pointer, target.nbytes)

    def _put(self, source, pointer):
        ctypes.memmove(pointer, source.ctypes.data, source.nbytes)

    def planes(self, picture):
        dtype, planes = picture.format.layout.dtype, []
        for pointer, pitch, shape in zip(
            picture.pointers, picture.pitches, picture.format.plane_shapes(), strict=True
        ):
            memory = (ctypes.c_uint8 * (pitch * shape[0])).from_address(pointer)
            memory.owner, strides = picture, (pitch, shape[2] * dtype.itemsize, dtype.itemsize)
            planes.append(np.ndarray(shape, dtype, memory, strides=strides))
        return tuple(planes)

    def encoded(self, tensor_map):
        """With the driver's checks."""
        address, sizes, pitches, lines, windows = astuple(tensor_map)
        assert not any(number % 16 for number in (address, *pitches)) and 0 < lines <= 256
        assert min(sizes) > 0 and pitches[0] >= 2 * sizes[0]
        first, last, stride = windows or [(0, 0), (0, 0), (1, 1)]
        assert all(-128 <= corner < 128 for corner in (*first, *last)) and max(stride) <= 8
        words = address, *(*sizes, 0, 0)[:4], *(*pitches, 0, 0)[:3], lines
        return struct.pack("9q6i32x", *words, *first, *last, *stride)

    def memory(self):
        return 7 * 10**9, 8 * 10**9
