"""What both editions have. A network's `doc_string` asks for a fault or a peculiarity."""

import ctypes
import os
import pickle
import weakref
from pathlib import Path

import tensorrt_rtx as trt

from . import captures

_MARK = b"fake plan"
_state = {"onnx": b"", "has_plugins": False, "logger": None}


def init_libnvinfer_plugins(logger, namespace):
    _state["has_plugins"] |= namespace == ""
    return trt.init_libnvinfer_plugins(logger, namespace)


def fail(message):
    _state["logger"].log(trt.ILogger.Severity.ERROR, message)
    return False


class OnnxParser(trt.OnnxParser):
    def parse(self, model):
        assert _state["has_plugins"]
        _state["onnx"] = model
        return super().parse(model)


class Builder(trt.Builder):
    _profile = None

    def create_optimization_profile(self):
        self._profile = super().create_optimization_profile()
        return self._profile

    def build_serialized_network(self, network, config):
        if pipe := os.environ.get("STAND_IN_COMPILER_WAITS_AT"):
            Path(pipe).read_bytes()
        if b"crashes the compiler" in _state["onnx"]:
            os.kill(os.getpid(), 9)
        if super().build_serialized_network(network, config) is None:
            return None
        tensors = [network.get_input(0), *map(network.get_output, range(network.num_outputs))]
        image = tensors[0]
        limits = self._profile.get_shape(image.name) if self._profile else [image.shape] * 3
        built = {
            "onnx": _state["onnx"],
            "tensors": {each.name: (tuple(each.shape), each.dtype.name) for each in tensors},
            "limits": [tuple(limit) for limit in limits],
            "has_user_allocation": config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION),
            "process": os.getpid(),
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        }
        return plan_of(built | self._notes())

    def _notes(self):
        return {}


def plan_of(built):
    return _MARK + pickle.dumps(built)


def built_of(plan):
    return pickle.loads(plan.removeprefix(_MARK))


class Runtime:
    def __init__(self, logger):
        assert isinstance(logger, trt.ILogger)
        _state["logger"] = logger

    def deserialize_cuda_engine(self, serialized_engine):
        if not serialized_engine.startswith(_MARK):
            return fail("Serialization assertion failed") or None
        built = built_of(serialized_engine)
        if b"uses a standard plugin" in built["onnx"] and not _state["has_plugins"]:
            return fail("Cannot find plugin") or None
        return self._engine_class(built)


class ICudaEngine:
    def __init__(self, built):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._built, self._session = built, onnxruntime.InferenceSession(built["onnx"], options)
        self._tensors, self._shapes = built["tensors"], {}
        self._input, *self._outputs = self._tensors

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.INPUT if name == self._input else trt.TensorIOMode.OUTPUT

    def get_tensor_shape(self, name):
        return trt.Dims(self._tensors[name][0])

    def get_tensor_dtype(self, name):
        return getattr(trt.DataType, self._tensors[name][1])

    def get_tensor_format(self, name):
        return trt.TensorFormat.LINEAR

    def get_tensor_location(self, name):
        return trt.TensorLocation.DEVICE

    def get_tensor_profile_shape(self, name, profile_index):
        assert (name, profile_index) == (self._input, 0)
        return [trt.Dims(limit) for limit in self._built["limits"]]

    @property
    def device_memory_size_v2(self):
        return 4096

    def _blank(self, shape):
        import numpy as np

        return np.zeros(shape, trt.nptype(self.get_tensor_dtype(self._input)))

    def _run(self, images):
        return self._session.run(self._outputs, {self._input: images})


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._shape, self._addresses, self._streams = engine, None, {}, set()
        self._memory, self._last_run, self._is_spoilt = None, None, False

    def set_device_memory(self, memory, size):
        assert type(memory) is int and memory and size >= self._engine.device_memory_size_v2
        self._memory = memory

    def set_input_shape(self, name, shape):
        smallest, _, largest = self._engine._built["limits"]
        assert name == self._engine._input and all(type(size) is int for size in shape)
        fits = all(a <= b <= c for a, b, c in zip(smallest, shape, largest, strict=True))
        self._shape = shape if fits else None
        return fits or fail("Set dimension does not satisfy any optimization profiles")

    def get_tensor_shape(self, name):
        engine, shape = self._engine, self._shape
        if shape not in engine._shapes:
            shapes = [shape, *(each.shape for each in engine._run(engine._blank(shape)))]
            engine._shapes[shape] = dict(zip(engine._tensors, shapes, strict=True))
        return trt.Dims(engine._shapes[shape][name])

    def set_tensor_address(self, name, memory):
        assert type(memory) is int
        self._addresses[name] = memory
        return name in self._engine._tensors

    def execute_async_v3(self, stream_handle):
        self._streams.add(stream_handle)
        assert type(stream_handle) is int and len(self._streams) == 1 and not self._is_spoilt
        is_bound = self._addresses.keys() == self._engine._tensors.keys()
        if not (self._memory and self._shape and is_bound):
            return fail("Not all is set")
        state = self._state()
        if stream_handle not in captures:
            self._last_run = state
            self._execute()
            return True
        assert self._last_run == state, "a capture must follow a run with the same shape"
        if b"cannot be captured" in self._engine._built["onnx"]:
            self._is_spoilt = True
            return fail("operation not permitted when stream is capturing")
        context = weakref.ref(self)

        def replay():
            assert context()._state() == state, "a captured context has been changed"
            context()._execute()

        captures[stream_handle].append(replay)
        return True

    def _state(self):
        return self._shape, self._memory, dict(self._addresses)

    def _execute(self):
        engine, images = self._engine, self._engine._blank(self._shape)
        ctypes.memmove(images.ctypes.data, self._addresses[engine._input], images.nbytes)
        for name, result in zip(engine._outputs, engine._run(images), strict=True):
            ctypes.memmove(self._addresses[name], result.ctypes.data, result.nbytes)
