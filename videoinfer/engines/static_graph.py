"""Rebuilds a graph that was traced for one image of one size, so that it takes a batch.

torchvision's detectors treat each image by itself before and after their network, in tensors that
have no batch axis. With every shape known, each such step can be given one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ..devices.base import Array, Shape

_RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# These change nothing but the shape, if they give as many values as they take.
_RESIZES = frozenset({"Concat", "Expand", "Pad", "Resize", "Split"})
_ELEMENTWISE = frozenset(
    "Abs Add And Cast Ceil Clip Div Equal Exp Floor Greater Less Log Max Min Mod Mul Neg Not Or "
    "Pow Reciprocal Relu Sigmoid Sqrt Sub Where Xor".split()
)
_DEFAULT_AXES = {"Concat": 0, "Gather": 0, "Softmax": -1, "Split": 0, "TopK": -1}
# Shapes, axes and scales are no longer than this. Longer constants cannot bear on a shape.
_MAX_SHAPE_VALUES = 256


@dataclass(frozen=True)
class _Value:
    """A tensor that depends on the pixels, with its shape and ONNX type in the old graph.

    Attributes:
        forms: Its names in the new graph, by the shape that follows the batch axis there.
    """

    shape: Shape
    kind: int
    forms: dict[Shape, str] = field(default_factory=dict)


def with_batch_axis(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with its constants folded, and a free batch axis before each output's own.

    An unknown operator is taken to treat the rows of its first axis alike, so try the result.

    Raises:
        NotImplementedError: If a shape is not fixed, or a step cannot be given the axis.
    """
    rebuilt = _Rebuilder(model)
    for node in model.graph.node:
        rebuilt.add(node)
    return rebuilt.finish()


class _Rebuilder:
    """Takes a graph's nodes in order, and makes those of the new graph."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._nodes: list[NodeProto] = []
        self._weights: dict[str, onnx.TensorProto] = {}
        self._image = image = model.graph.input[0]
        shape = tuple(axis.dim_value for axis in image.type.tensor_type.shape.dim)
        if shape[0] != 1 or not all(shape):
            raise NotImplementedError("its input has no fixed size")
        self._constants = {
            item.name: numpy_helper.to_array(item) for item in model.graph.initializer
        }
        kind = image.type.tensor_type.elem_type
        self._values = {image.name: _Value(shape, kind, {shape[1:]: image.name})}
        self._batch: str | None = None

    def add(self, node: NodeProto) -> None:
        constants, values = self._constants, self._values
        if node.domain not in ("", "ai.onnx") or node.op_type == "DequantizeLinear":
            raise NotImplementedError(f"it has {node.op_type}")
        varying = [name for name in node.input if name in values]
        if not varying or node.op_type in ("Shape", "Size"):
            feeds = {name: constants[name] for name in node.input if name in constants}
            feeds |= {name: np.broadcast_to(False, values[name].shape) for name in varying}
            constants.update(zip(node.output, self._evaluated(node, feeds), strict=True))
            return
        outputs = self._inferred(node)
        if source := self._only_reshaped(node, varying, outputs):
            outputs = [_Value(outputs[0].shape, source.kind, source.forms)]
        elif node.op_type == "Gather" and node.input[1] in values:
            self._gather(node, outputs[0])
        else:
            self._general(node, outputs)
        values.update(zip(node.output, outputs, strict=True))

    def finish(self) -> onnx.ModelProto:
        outputs = []
        for output in self._model.graph.output:
            shape = self._shape(output.name)
            source = self._form(output.name, shape)
            self._nodes.append(helper.make_node("Identity", [source], [output.name]))
            kind = output.type.tensor_type.elem_type
            outputs.append(helper.make_tensor_value_info(output.name, kind, ["batch", *shape]))
        weights = list(self._weights.values())
        graph = helper.make_graph(self._nodes, "batched", [self._image], outputs, weights)
        graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
        model = helper.make_model(
            graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version
        )
        model.metadata_props.extend(self._model.metadata_props)
        return model

    def _shape(self, name: str) -> Shape:
        return (self._values[name] if name in self._values else self._constants[name]).shape

    def _evaluated(self, node: NodeProto, feeds: dict[str, Array]) -> list[Array]:
        # Given a node without a graph, the evaluator would take it to be of the latest opset.
        outputs = list(map(helper.make_empty_tensor_value_info, node.output))
        graph = helper.make_graph([node], "constant", [], outputs)
        try:
            results = ReferenceEvaluator(graph, opsets=self._opsets).run(None, feeds)
        except (RuntimeError, TypeError, ValueError) as error:
            raise NotImplementedError(f"its {node.op_type} cannot be folded: {error}") from error
        return list(map(np.asarray, results))

    def _inferred(self, node: NodeProto) -> list[_Value]:
        types, data = {}, {}
        for name in filter(None, node.input):
            if (constant := self._constants.get(name)) is None:
                kind = self._values[name].kind
            else:
                kind = helper.np_dtype_to_tensor_dtype(constant.dtype)
                if constant.size <= _MAX_SHAPE_VALUES:
                    data[name] = numpy_helper.from_array(constant, name)
            types[name] = helper.make_tensor_type_proto(kind, self._shape(name))
        schema = onnx.defs.get_schema(node.op_type, self._opsets[""])
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        outputs = []
        for name in node.output:
            tensor = found.get(name, onnx.TypeProto()).tensor_type
            shape = tuple(axis.dim_value for axis in tensor.shape.dim)
            if not (tensor.HasField("shape") and all(shape)):
                raise NotImplementedError(f"the shape of its {node.op_type} is not fixed")
            outputs.append(_Value(shape, tensor.elem_type))
        return outputs

    def _only_reshaped(
        self, node: NodeProto, varying: Sequence[str], outputs: Sequence[_Value]
    ) -> _Value | None:
        """The input whose values the node gives in the same order, if there is one."""
        source = self._values[varying[0]]
        if len(varying) > 1 or math.prod(outputs[0].shape) != math.prod(source.shape):
            return None
        if node.op_type in ("Gather", "GatherND"):
            # Either the indices or the table may be a plain count.
            [count] = [self._constants[name] for name in node.input if name in self._constants]
            return source if np.array_equal(count.ravel(), np.arange(count.size)) else None
        is_same = node.op_type == "Cast" and outputs[0].kind == source.kind
        return source if is_same or node.op_type in _RESHAPES | _RESIZES else None

    def _gather(self, node: NodeProto, output: _Value) -> None:
        """With indices that depend on the pixels, each image picks rows of its own."""
        table, indices = node.input
        shape, count = self._shape(table), self._shape(indices)
        if _attribute(node, "axis", 0) or len(count) != 1:
            raise NotImplementedError("it gathers along an inner axis")
        if table in self._constants:
            name = self._emit("Gather", self._weight(table), self._form(indices, count))
        else:
            rows = self._form(indices, count + (1,) * (len(shape) - 1))
            if len(shape) > 1:
                rows = self._emit("Expand", rows, self._integers(1, *output.shape))
            name = self._emit("GatherElements", self._form(table, shape), rows, axis=1)
        output.forms[output.shape] = name

    def _general(self, old: NodeProto, outputs: Sequence[_Value]) -> None:
        """The batch takes the place of a first axis of length 1, or else goes before all axes."""
        kind, node = old.op_type, NodeProto()
        node.CopyFrom(old)
        batched = [name for name in node.input if name in self._values or kind == "Concat"]
        shapes = {name: self._shape(name) for name in batched}
        if kind in _ELEMENTWISE:
            rank = len(outputs[0].shape)
            shapes = {name: (1,) * (rank - len(shape)) + shape for name, shape in shapes.items()}
        rank = len(shapes[batched[0]])
        leading = {shape[:1] for shape in [*shapes.values(), *(item.shape for item in outputs)]}
        axis = _attribute(node, "axis", _DEFAULT_AXES[kind]) % rank if kind in _DEFAULT_AXES else 1
        order = _attribute(node, "perm", list(reversed(range(rank))))
        in_place = leading == {(1,)} and axis > 0 and (kind != "Transpose" or order[0] == 0)
        inputs = [
            self._form(name, shapes[name][in_place:]) if name in shapes else self._weight(name)
            for name in node.input
        ]
        if in_place:
            if kind == "Resize" and len(sizes := self._constants.get(node.input[-1], ())) == rank:
                inputs[3:] = [self._with_batch(*sizes[1:])] if len(inputs) == 4 else []
        elif kind in _DEFAULT_AXES:
            _set_attribute(node, "axis", axis + 1)
        elif kind == "Transpose":
            _set_attribute(node, "perm", [0, *(axis + 1 for axis in order)])
        elif kind == "Slice":
            count = len(self._constants[node.input[1]])
            axes = self._constants.get("".join(node.input[3:4]), np.arange(count))
            inputs[3:4] = [self._integers(*(axes % rank + 1))]
        elif kind == "Pad" and not any(node.input[3:]):
            before, after = self._constants[node.input[1]].reshape(2, rank)
            inputs[1] = self._integers(0, *before, 0, *after)
        elif kind not in _ELEMENTWISE:
            raise NotImplementedError(f"its {kind} has no batch axis")
        node.input[:] = inputs
        node.output[:] = [f"{name}/batched" for name in node.output]
        self._nodes.append(node)
        for output, name in zip(outputs, node.output, strict=True):
            output.forms[output.shape[in_place:]] = name

    def _form(self, name: str, shape: Shape) -> str:
        """The tensor as `[batch, *shape]`."""
        if name in self._constants:
            row = self._weight(f"{name}/row {shape}", self._constants[name].reshape(1, *shape))
            return self._emit("Expand", row, self._with_batch(*shape))
        forms = self._values[name].forms
        if shape not in forms:
            source = next(iter(forms.values()))
            forms[shape] = self._emit("Reshape", source, self._integers(0, *shape))
        return forms[shape]

    def _with_batch(self, *sizes: int) -> str:
        if self._batch is None:
            shape = self._emit("Shape", self._image.name)
            self._batch = self._emit("Gather", shape, self._integers(0))
        return self._emit("Concat", self._batch, self._integers(*sizes), axis=0)

    def _integers(self, *numbers: int) -> str:
        array = np.array(numbers, np.int64)
        return self._weight(f"integers {array.tolist()}", array)

    def _weight(self, name: str, array: Array | None = None) -> str:
        if name and name not in self._weights:
            array = self._constants[name] if array is None else array
            self._weights[name] = numpy_helper.from_array(array, name)
        return name

    def _emit(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"batched {kind} {len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name


def _attribute(node: NodeProto, name: str, default: Any) -> Any:
    found = (helper.get_attribute_value(item) for item in node.attribute if item.name == name)
    return next(found, default)


def _set_attribute(node: NodeProto, name: str, value: Any) -> None:
    others = [item for item in node.attribute if item.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, value)])
