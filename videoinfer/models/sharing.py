"""What the models of one network share: its engines, and its file, which is read only once."""

import copy
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from ..devices.base import CpuDevice, CpuStream, Shape, Stream
from ..engines.base import Engine, EngineOptions, run_from_host
from ..engines.network import Network
from ..engines.onnxruntime import OnnxRuntimeEngine
from ..errors import VideoInferError
from ..util.memo import memoized
from .model_file import NamedOutputs
from .probe import GREY


class SharedEngines:
    """The engines of one device, each of which lives only while a model holds it. Thread-safe."""

    def __init__(self) -> None:
        self._engines = weakref.WeakValueDictionary[Hashable, Engine]()
        self._making = weakref.WeakValueDictionary[Hashable, threading.Lock]()
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._engines

    def get(self, key: Hashable, make: Callable[[], Engine]) -> Engine:
        """`key` must cover the network, and all else that `make` depends on."""
        with self._lock:
            making = self._making.setdefault(key, threading.Lock())
        with making:
            if (engine := self._engines.get(key)) is None:
                engine = self._engines[key] = make()
            return engine


def run_on_grey(engine: Engine, stream: Stream, shape: Shape) -> NamedOutputs:
    """The outputs for one grey image, which make up the `ProbeOutputs`."""
    level = 115 if engine.input_dtype == np.uint8 else GREY
    grey = np.full((engine.batch_sizes[0], *shape), level, np.float32)
    outputs = [output[0] for output in run_from_host(engine, grey, stream, only_row=0)]
    return [output.name for output in engine.output_specs(shape)], outputs


def _packed(outputs: NamedOutputs) -> bytes:
    names, arrays = outputs
    return msgspec.msgpack.encode([names, [(a.dtype.str, a.shape, a.tobytes()) for a in arrays]])


def _unpacked(content: bytes) -> NamedOutputs:
    layout = tuple[list[str], list[tuple[str, list[int], memoryview]]]
    names, arrays = msgspec.msgpack.decode(content, type=layout)
    return names, [np.frombuffer(data, kind).reshape(shape).copy() for kind, shape, data in arrays]


class SharedNetwork:
    """A network that has been read, with what its models have in common while they load.

    Attributes:
        failures: Why an engine could not be made, so that no other model waits for it again.
    """

    def __init__(self, path: Path, engines: SharedEngines | None = None) -> None:
        self.network = Network.load(path)
        self.engines = engines or SharedEngines()
        self.failures: dict[Hashable, VideoInferError] = {}
        self._references: dict[EngineOptions, Engine] = {}
        self._grey: dict[Shape, bytes] = {}
        self._derived: dict[str, SharedNetwork] = {}

    def of(self, network: Network) -> "SharedNetwork":
        """The same for a network that was derived from this one, as by cutting off outputs."""
        if network is self.network:
            return self
        if network.digest not in self._derived:
            other = self._derived[network.digest] = copy.copy(self)
            other.network, other._references, other._grey, other._derived = network, {}, {}, {}
        return self._derived[network.digest]

    def reference(self, options: EngineOptions) -> Engine:
        """ONNX Runtime on the CPU."""
        make = partial(OnnxRuntimeEngine, self.network, options, CpuDevice())
        engine = self.engines.get((self.network.digest, "reference", options), make)
        return self._references.setdefault(options, engine)

    def grey_outputs(self, options: EngineOptions, shape: Shape) -> NamedOutputs:
        def make() -> bytes:
            return _packed(run_on_grey(self.reference(options), CpuStream(), shape))

        if shape not in self._grey:
            self._grey[shape] = memoized(("grey", self.network.digest, shape), make)
        return _unpacked(self._grey[shape])
