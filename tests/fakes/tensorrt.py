"""TensorRT-RTX with its real builder, and a runtime that runs the builder's ONNX on the CPU.

The runtime keeps to the documented rules: shapes inside the profile, all memory given, and a
context used on one stream. test_tensorrt.py checks its methods against the real bindings.
"""

import ctypes
from types import SimpleNamespace

import numpy as np
import onnxruntime
import tensorrt_rtx as trt

_built = {}
_last = SimpleNamespace(onnx=None)


class OnnxParser(trt.OnnxParser):
    def parse(self, model):
        _last.onnx = model
        return super().parse(model)


class Builder(trt.Builder):
    def __init__(self, logger):
        super().__init__(logger)
        self.profile = None

    def create_optimization_profile(self):
        self.profile = super().create_optimization_profile()
        return self.profile

    def build_serialized_network(self, network, config):
        plan = super().build_serialized_network(network, config)
        if plan is not None:
            tensors = [network.get_input(0), *map(network.get_output, range(network.num_outputs))]
            limits = (
                self.profile.get_shape(tensors[0].name) if self.profile else [tensors[0].shape] * 3
            )
            _built[bytes(plan)] = (
                _last.onnx,
                {tensor.name: (tuple(tensor.shape), tensor.dtype) for tensor in tensors},
                [tuple(limit) for limit in limits],
            )
        return plan


class Runtime:
    def __init__(self, logger):
        assert isinstance(logger, trt.ILogger)

    def deserialize_cuda_engine(self, content, /):
        return ICudaEngine(*_built[content]) if content in _built else None


class ICudaEngine:
    def __init__(self, model, tensors, limits):
        self._session = onnxruntime.InferenceSession(model)
        self._tensors, self._limits = tensors, limits
        self._input, *self._outputs = tensors

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index, /):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name, /):
        return trt.TensorIOMode.INPUT if name == self._input else trt.TensorIOMode.OUTPUT

    def get_tensor_shape(self, name, /):
        return trt.Dims(self._tensors[name][0])

    def get_tensor_dtype(self, name, /):
        return self._tensors[name][1]

    def get_tensor_format(self, name, /):
        return trt.TensorFormat.LINEAR

    def get_tensor_profile_shape(self, name, profile_index, /):
        assert (name, profile_index) == (self._input, 0)
        return [trt.Dims(limit) for limit in self._limits]

    @property
    def device_memory_size_v2(self):
        return 4096

    def create_execution_context(self, strategy, /):
        assert strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._shape, self._addresses, self._streams = engine, None, {}, set()
        self._has_memory = False

    def set_device_memory(self, memory, size, /):
        assert type(memory) is int and memory and size >= self._engine.device_memory_size_v2
        self._has_memory = True

    def set_input_shape(self, name, shape, /):
        smallest, _, largest = self._engine._limits
        assert name == self._engine._input and all(type(size) is int for size in shape)
        fits = all(a <= b <= c for a, b, c in zip(smallest, shape, largest, strict=True))
        self._shape = shape if fits else None
        return fits

    def get_tensor_shape(self, name, /):
        engine = self._engine
        images = np.zeros(self._shape, trt.nptype(engine.get_tensor_dtype(engine._input)))
        return trt.Dims(engine._session.run([name], {engine._input: images})[0].shape)

    def set_tensor_address(self, name, memory, /):
        assert type(memory) is int
        self._addresses[name] = memory
        return name in self._engine._tensors

    def execute_async_v3(self, stream_handle, /):
        engine = self._engine
        self._streams.add(stream_handle)
        assert type(stream_handle) is int and len(self._streams) == 1
        if (
            not self._has_memory
            or self._shape is None
            or self._addresses.keys() != engine._tensors.keys()
        ):
            return False
        images = np.empty(self._shape, trt.nptype(engine.get_tensor_dtype(engine._input)))
        ctypes.memmove(images.ctypes.data, self._addresses[engine._input], images.nbytes)
        results = engine._session.run(engine._outputs, {engine._input: images})
        for name, result in zip(engine._outputs, results, strict=True):
            ctypes.memmove(self._addresses[name], result.ctypes.data, result.nbytes)
        return True


MODULE = SimpleNamespace(
    **{**vars(trt), "Builder": Builder, "OnnxParser": OnnxParser, "Runtime": Runtime}
)
