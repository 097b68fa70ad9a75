"""Captures work on our streams as CUDA graphs, on the one thread that prepares all torch work."""

import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from ...devices.base import Device
from ...devices.gpu import GpuDevice, GpuStream
from ...errors import DeviceError, ModelError, VideoInferError

Returned = TypeVar("Returned")

# cuDNN remembers its choice of kernels for each thread alone, and can take many seconds to choose
# again; tracing and compiling use global state.
_preparer = ThreadPoolExecutor(1, "torch-preparer")


def prepared(work: Callable[[], Returned]) -> Returned:
    """Run it on the preparing thread, and wait for its result."""
    return _preparer.submit(torch_work()(work)).result()


@contextmanager
def torch_work() -> Iterator[None]:
    """Turns gradients off, and PyTorch's errors into ours."""
    try:
        with torch.no_grad():
            yield
    except VideoInferError:
        raise
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error).partition(" If reserved")[0]) from error
    except RuntimeError as error:
        raise ModelError(f"PyTorch cannot run it: {error}") from error


def torch_device(device: Device) -> torch.device:
    is_amd = device.platform == "hip"
    if isinstance(device, GpuDevice) and not (
        torch.cuda.is_available() and bool(torch.version.hip) == is_amd
    ):
        raise DeviceError(
            f"PyTorch {torch.__version__} cannot use {device.name}; install its "
            f"{'ROCm' if is_amd else 'CUDA'} build from pytorch.org"
        )
    # PyTorch's ROCm build calls its GPUs "cuda" too.
    return torch.device(device.name.replace("hip", "cuda"))


class TorchStream:
    """Torch's view of one of our streams. Its graphs run one at a time, and share memory."""

    def __init__(self, stream: GpuStream, device: torch.device) -> None:
        self._stream = torch.cuda.get_stream_from_external(stream.handle, device)
        self._device = stream.device
        self._pool = torch.cuda.graph_pool_handle()
        # Torch refuses a pool whose graphs have all been freed.
        self._first_graph: Any = None

    def warm_up(self, queue: Callable[[], object]) -> None:
        """Run it once, since what a first run sets up cannot be captured."""

        def run() -> None:
            with torch.cuda.stream(self._stream):
                queue()
                self._stream.synchronize()
                # It leaves memory in torch's cache that the graphs never use.
                torch.cuda.empty_cache()

        prepared(run)

    def capture(self, queue: Callable[[], Returned]) -> tuple[Callable[[], None], Returned]:
        """The call that replays its work, and what it returned."""
        graph = torch.cuda.CUDAGraph()

        def record() -> Returned:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    return queue()
                finally:
                    graph.capture_end()

        def replay() -> None:
            with torch.cuda.stream(self._stream):
                graph.replay()

        with self._device.capturing():
            returned = prepared(record)
        self._first_graph = self._first_graph or graph
        return replay, returned


_torch_streams = weakref.WeakKeyDictionary[GpuStream, TorchStream]()


def torch_stream(stream: GpuStream, device: torch.device) -> TorchStream:
    if stream not in _torch_streams:
        _torch_streams[stream] = TorchStream(stream, device)
    return _torch_streams[stream]
