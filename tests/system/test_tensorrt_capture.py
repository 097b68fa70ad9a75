"""The TensorRT engine's CUDA graphs on a real GPU, around a stand-in that launches one kernel."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import videoinfer as vi
from videoinfer.engines.tensorrt import library

SIDE = 16
# The mean of each channel, by way of the activations.
SOURCE = """
extern "C" __global__ void means(const float* images, float* activations, float* logits) {
    for (int i = 0; i < 256; ++i)
        activations[blockIdx.x] = (i ? activations[blockIdx.x] : 0) + images[blockIdx.x * 256 + i];
    logits[blockIdx.x] = activations[blockIdx.x] / 32;
}
"""


class StandIn:
    """TensorRT's module, runtime and engine in one, for a classifier of colours."""

    TensorIOMode = SimpleNamespace(INPUT="images")
    TensorFormat = SimpleNamespace(LINEAR=0)
    TensorLocation = SimpleNamespace(DEVICE=0)
    ExecutionContextAllocationStrategy = SimpleNamespace(USER_MANAGED=2)
    ILogger, nptype = object, np.dtype
    num_io_tensors, device_memory_size_v2 = 2, 4096

    def __init__(self, habit):
        import cupy

        self.cupy, self.habit, self.runs = cupy, habit, 0
        self.kernel = cupy.RawKernel(SOURCE, "means")
        self.Runtime = self.deserialize_cuda_engine = lambda _: self
        self.init_libnvinfer_plugins = lambda *_: True
        self.get_tensor_name = ["images", "logits"].__getitem__
        self.get_tensor_mode = lambda name: name
        self.get_tensor_format = self.get_tensor_location = lambda _: 0
        self.get_tensor_dtype = lambda _: "float32"
        self.get_tensor_shape = lambda _: (-1, 3, SIDE, SIDE)
        self.get_tensor_profile_shape = lambda *_: [(n, 3, SIDE, SIDE) for n in (1, 32, 32)]
        self.create_execution_context = lambda _: Context(self)


class Context:
    def __init__(self, engine):
        self._engine, self._addresses = engine, {}

    def set_input_shape(self, name, shape):
        self._shape = shape
        return True

    def get_tensor_shape(self, name):
        return self._shape if name == "images" else self._shape[:2]

    def set_device_memory(self, memory, size):
        self._addresses["activations"] = memory

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, handle):
        engine, cuda = self._engine, self._engine.cupy.cuda
        engine.runs += 1
        addresses = [np.uint64(self._addresses[n]) for n in ("images", "activations", "logits")]
        stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        try:
            with cuda.Stream.from_external(stream):
                engine.kernel((3 * self._shape[0],), (1,), tuple(addresses))
            if "waits" in engine.habit:
                cuda.runtime.streamSynchronize(handle)
            if "allocates" in engine.habit:
                cuda.runtime.free(cuda.runtime.malloc(256))
        except cuda.runtime.CUDARuntimeError:
            return "unaware" in engine.habit
        return True


@pytest.mark.parametrize("habit", ["", "waits", "allocates", "waits, unaware of the failure"])
def test_every_batch_is_right_with_or_without_a_graph(cuda, monkeypatch, tmp_path, habit):
    stand_in = StandIn(habit)
    installed = library.TensorRtLibrary(stand_in)
    monkeypatch.setattr(library, "_loaded", lambda: installed)
    monkeypatch.setattr(library, "installed_tensorrt", lambda: "tensorrt")
    (tmp_path / "net.engine").write_bytes(b"plan")
    settings = {"task": "classify", "names": ["r", "g", "b"], "std": (1, 1, 1)}

    def check(seed):
        random = np.random.default_rng(seed)
        for count in (1, 3, 70, 7, 20, 1):
            colours = random.integers(256, size=(count, 3), dtype=np.uint8)
            futures = [model.commit(np.full((SIDE, SIDE, 3), colour)) for colour in colours]
            scores = [future.result().attributes["net"]["score"] for future in futures]
            weights = np.exp(colours / 255 * 8)
            np.testing.assert_allclose(scores, weights.max(1) / weights.sum(1), atol=0.002)

    with vi.Model(tmp_path / "net.engine", device=cuda["device"], **settings) as model:
        with ThreadPoolExecutor(2) as threads:
            # Captures meet other threads' batches and uploads.
            running = [threads.submit(check, seed) for seed in range(2)]
            model._store.warm_up(model._graph.models.values())
            for each in running:
                each.result()
        runs = stand_in.runs
        check(2)
        assert (stand_in.runs > runs) == bool(habit)
