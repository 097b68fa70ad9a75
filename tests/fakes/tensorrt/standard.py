"""TensorRT 10 and 11, whose builder times each layer unless its timing cache has it."""

import os
import weakref

import tensorrt_rtx as trt

from . import common
from .common import IExecutionContext, OnnxParser, init_libnvinfer_plugins  # noqa: F401

__version__ = "11.4.0.106"
_RTX_ONLY = (
    "ComputeCapability CudaGraphStrategy DynamicShapesKernelSpecializationStrategy EngineValidity "
    "EngineInvalidityDiagnostics IRuntimeCache"
).split()


def __getattr__(name):
    if name in _RTX_ONLY:
        raise AttributeError(name)
    return getattr(trt, name)


def _driver():
    return os.environ.get("STAND_IN_DRIVER", "580").encode()


class ITimingCache:
    def __init__(self, content):
        self._driver, *self._layers = (content or _driver()).split(b";")

    def serialize(self):
        return memoryview(b";".join([self._driver, *self._layers]))


class IBuilderConfig:
    __slots__ = "_cache", "_real", "max_aux_streams"

    def __init__(self, real):
        self._real, self._cache = real, lambda: None

    def add_optimization_profile(self, profile):
        return self._real.add_optimization_profile(profile)

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        if fits := ignore_mismatch or cache._driver == _driver():
            # Nothing promises that the bindings keep it alive.
            self._cache = weakref.ref(cache)
        return fits

    def get_timing_cache(self):
        return self._cache()


class Builder(common.Builder):
    def create_builder_config(self):
        return IBuilderConfig(super().create_builder_config())

    def build_serialized_network(self, network, config):
        known = config.get_timing_cache()._layers
        layers = {f"{layer.type} {layer.get_output(0).shape}".encode() for layer in network}
        self._timed = sorted(layers.difference(known))
        known += self._timed
        config._real.num_compute_capabilities = 1
        config._real.set_compute_capability(trt.ComputeCapability.SM89, 0)
        return super().build_serialized_network(network, config._real)

    def _notes(self):
        return {"timed": self._timed}


class ICudaEngine(common.ICudaEngine):
    def create_execution_context(self, strategy):
        assert strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self)


class Runtime(common.Runtime):
    _engine_class = ICudaEngine
