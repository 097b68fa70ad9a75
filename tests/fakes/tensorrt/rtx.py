"""TensorRT-RTX, which compiles kernels for each new shape unless its runtime cache has them."""

import weakref

import tensorrt_rtx as trt

from . import captures, common
from .common import Builder, OnnxParser, init_libnvinfer_plugins  # noqa: F401

__version__ = trt.__version__
_HEADER = b"kernels"
# The shapes of input that kernels have been compiled for.
compiled = []


def __getattr__(name):
    return getattr(trt, name)


class IRuntimeCache:
    def __init__(self):
        self._kernels = set()

    def serialize(self):
        return memoryview(b";".join([_HEADER, *sorted(self._kernels)]))

    def deserialize(self, blob):
        header, *kernels = blob.split(b";")
        self._kernels |= set(kernels) if header == _HEADER else set()
        return header == _HEADER


class IRuntimeConfig:
    __slots__ = (
        "__weakref__",
        "_allocation",
        "_cache",
        "dynamic_shapes_kernel_specialization_strategy",
    )

    def __init__(self):
        self._allocation, self._cache = trt.ExecutionContextAllocationStrategy.STATIC, None
        lazy = trt.DynamicShapesKernelSpecializationStrategy.LAZY
        self.dynamic_shapes_kernel_specialization_strategy = lazy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        # Nothing promises that the bindings keep it alive.
        self._cache = weakref.proxy(cache)
        return True

    def set_execution_context_allocation_strategy(self, strategy):
        self._allocation = strategy


class IExecutionContext(common.IExecutionContext):
    def __init__(self, engine, config):
        super().__init__(engine)
        self._config = weakref.proxy(config)

    def is_stream_capturable(self, stream):
        assert type(stream) is int and self._shape
        return self._engine._built["has_user_allocation"]

    def execute_async_v3(self, stream_handle):
        if stream_handle in captures:
            strategy = self._config.dynamic_shapes_kernel_specialization_strategy
            assert strategy == trt.DynamicShapesKernelSpecializationStrategy.EAGER
            assert self.is_stream_capturable(stream_handle)
        if (kernel := repr(self._shape).encode()) not in self._config._cache._kernels:
            self._config._cache._kernels.add(kernel)
            compiled.append(self._shape)
        return super().execute_async_v3(stream_handle)


class ICudaEngine(common.ICudaEngine):
    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config):
        assert runtime_config._allocation == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self, runtime_config)


class Runtime(common.Runtime):
    _engine_class = ICudaEngine
