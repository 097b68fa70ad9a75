"""MIGraphX's binding, with programs that ONNX Runtime runs on the emulated GPU's memory.

It keeps to the real one's signatures, and insists on every parameter in exactly its shape. Runs of
one program share its activations, so it also refuses one while another stream's is unfinished.
The compiler's process imports it as it would the real one, and needs nothing heavy for that.
"""

import ctypes
import itertools
import math
import operator
import os
import pickle
import sys
from pathlib import Path

__version__ = "2.13.0"

_NAMINGS = {
    "current": lambda index, _: f"main:#output_{index if index < 10 else f':{index:05}'}",
    "rocm6": lambda index, _: f"main:#output_{index}",
    "unnamed": lambda index, count: f"output_{index}" if count > 1 else "output",
    # No version is known to do this.
    "reversed": lambda index, count: f"main:#output_{count - 1 - index}",
}
_naming = "current"
_TYPES = {"half": "float16", "float": "float32", **{n: n for n in ("uint8", "int32", "int64")}}
_unfinished = {}


def _stream_waited(handle):
    _unfinished.pop(handle, None)


def _packed(lens):
    return [math.prod(lens[axis + 1 :]) for axis in range(len(lens))]


class shape:
    def __init__(self, *, type="float_type", lens=(1,), strides=None):
        self._type, self._lens = type.removesuffix("_type"), list(lens)
        self._strides = list(strides or _packed(lens))

    def lens(self):
        return list(self._lens)

    def strides(self):
        return list(self._strides)

    def elements(self):
        return math.prod(self._lens)

    def type_string(self):
        return f"{self._type}_type"

    def type_size(self):
        return int(_TYPES[self._type].lstrip("floatuin")) // 8

    def bytes(self):
        last = sum(map(operator.mul, [size - 1 for size in self._lens], self._strides))
        return (last + 1) * self.type_size()

    def standard(self):
        axes = zip(self._lens, self._strides, _packed(self._lens), strict=True)
        return all(size == 1 or stride == packed for size, stride, packed in axes)

    def dynamic(self):
        return False

    def __eq__(self, other):
        return vars(self) == vars(other)


class argument:
    def get_shape(self):
        return self._shape

    def data_ptr(self):
        return self._address

    def _view(self):
        import numpy as np

        memory = (ctypes.c_char * self._shape.bytes()).from_address(self._address)
        strides = [stride * self._shape.type_size() for stride in self._shape.strides()]
        return np.ndarray(self._shape.lens(), _TYPES[self._shape._type], memory, 0, strides)


def argument_from_pointer(shape, address):
    if type(address) is not int or not isinstance(shape, globals()["shape"]):
        raise TypeError("incompatible function arguments")
    made = argument()
    made._shape, made._address = shape, address
    return made


class target:
    pass


def get_target(name, /):
    if name != "gpu":
        raise RuntimeError(f"Requested target '{name}' is not loaded or not supported")
    return target()


class program:
    def __init__(self):
        self._saved = {}

    def compile(self, t, offload_copy=True, fast_math=True, exhaustive_tune=False):
        assert isinstance(t, target)
        if b"crashes the compiler" in self._saved["onnx"]:
            print("Memory access fault by GPU node-1", file=sys.stderr, flush=True)
            os.kill(os.getpid(), 9)
        if b"has an unknown operator" in self._saved["onnx"]:
            raise RuntimeError("parse_graph:\nUnknown operator: Det")
        if pipe := os.environ.get("STAND_IN_COMPILER_WAITS_AT"):
            Path(pipe).read_bytes()
        gpus = os.environ.get("HIP_VISIBLE_DEVICES")
        self._saved |= {"offload_copy": offload_copy, "process": os.getpid(), "gpus": gpus}

    def is_compiled(self):
        return "offload_copy" in self._saved

    def get_parameter_shapes(self):
        # The real map has no order. This one is wrong both as it comes and when sorted as text.
        return dict(reversed(self._parameters.items()))

    def get_output_shapes(self):
        return list(self._results)

    def run_async(self, params, stream, stream_name, /):
        if type(params) is not dict or type(stream) is not int:
            raise TypeError("incompatible function arguments")
        if stream_name != "ihipStream_t":
            raise RuntimeError(f"any_ptr: type mismatch: {stream_name} != ihipStream_t")
        assert not self._saved["offload_copy"], "device memory was taken for the host's"
        for name, wanted in self._parameters.items():
            if name not in params:
                raise RuntimeError(f"Parameter not found: {name}")
            if params[name].get_shape() != wanted:
                raise RuntimeError(f"Incorrect shape for parameter: {name}")
        others = [programs for handle, programs in list(_unfinished.items()) if handle != stream]
        assert self not in itertools.chain(*others), "two streams share the program's activations"
        _unfinished.setdefault(stream, []).append(self)

        arrays = self._session.run(None, {self._input: params[self._input]._view()})
        results = []
        for array, result, home in zip(arrays, self._results, self._homes, strict=True):
            address = params[home].data_ptr() if isinstance(home, str) else ctypes.addressof(home)
            results.append(argument_from_pointer(result, address))
            results[-1]._view()[...] = array
        return results

    def _finalize(self):
        import numpy as np
        import onnx
        import onnxruntime

        graph = onnx.load_from_string(self._saved["onnx"]).graph
        self._session = onnxruntime.InferenceSession(self._saved["onnx"])
        [image] = self._session.get_inputs()
        # As in the real parser, a free dimension that is not given becomes 1.
        free = [size if isinstance(size, int) else 1 for size in image.shape]
        lens = self._saved["dimensions"].get(image.name, free)
        kind = image.type[len("tensor(") : -1].replace("float16", "half")
        self._input, self._parameters = image.name, {image.name: shape(type=kind, lens=lens)}
        arrays = self._session.run(None, {image.name: np.zeros(lens, _TYPES[kind])})

        makers = {node.output[0]: node for node in graph.node}
        varying = {image.name}
        for node in graph.node:
            if varying.intersection(node.input):
                varying.update(node.output)
        self._results, self._homes = [], []
        for index, (output, array) in enumerate(zip(graph.output, arrays, strict=True)):
            strides, maker = None, makers.get(output.name)
            if maker and maker.op_type == "Transpose":
                order = list(maker.attribute[0].ints)
                before = _packed([array.shape[axis] for axis in np.argsort(order)])
                strides = [before[axis] for axis in order]
            kind = next(kind for kind, dtype in _TYPES.items() if array.dtype == dtype)
            result = shape(type=kind, lens=array.shape, strides=strides)
            if output.name in varying and not self._saved["offload_copy"]:
                home = _NAMINGS[_naming](index, len(arrays))
                self._parameters[home] = result
            else:
                home = ctypes.create_string_buffer(result.bytes())
            self._results.append(result)
            self._homes.append(home)


def parse_onnx(filename, default_dim_value=0, *, map_input_dims=None):
    if type(filename) is not str:
        raise TypeError("incompatible function arguments")
    made = program()
    made._saved = {"onnx": Path(filename).read_bytes(), "dimensions": map_input_dims or {}}
    return made


def save(p, filename, format="msgpack"):
    if type(filename) is not str:
        raise TypeError("incompatible function arguments")
    Path(filename).write_bytes(b"mxr" + pickle.dumps(p._saved))


def load(filename, format="msgpack"):
    if type(filename) is not str:
        raise TypeError("incompatible function arguments")
    content = Path(filename).read_bytes()
    if not content.startswith(b"mxr"):
        raise RuntimeError("parse error")
    made = program()
    made._saved = pickle.loads(content[3:])
    if made.is_compiled():
        made._finalize()
    return made
