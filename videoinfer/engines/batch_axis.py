"""Gives a batch to an export for one image of a fixed size, by following the batch's axis.

Such an export has 1 written wherever its batch was, and often has the batch merged into another
axis, as in [batch * heads, tokens, channels]. So each node is changed to suit, from the shapes that
values have for one image: a Reshape leaves the batch's axis open, a class token is repeated for
each image, and a batch that lies where a node works is moved out of its way.
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from ..devices.base import Array
from ..errors import ModelError
from .network import InputSpec
from .onnx_graph import attribute_of, keep_outputs, names_read, opset_of, set_nodes
from .onnxruntime import run_once

_ELEMENTWISE = (
    "Abs Acos Add And Asin Atan Cast CastLike Ceil Celu Clip Cos DequantizeLinear Div Dropout Elu "
    "Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN "
    "LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu QuantizeLinear "
    "Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum Swish Tan Tanh "
    "Where Xor"
)
# With the number of inputs that have the batch first.
_BATCH_FIRST = {"Attention": 3, "GridSample": 2} | dict.fromkeys(
    "AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool "
    "GlobalMaxPool GroupNormalization InstanceNormalization LRN MaxPool SpaceToDepth".split(),
    1,
)
_REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare"
).split()


class _Place(NamedTuple):
    """Where a value has the batch: that axis is as if it were [outer, batch, the rest]."""

    axis: int
    outer: int = 1

    def moved(self, by: int) -> "_Place":
        return _Place(self.axis + by, self.outer)

    def runs_before(self, shape: Sequence[int]) -> int:
        """How many runs of values in memory each image has."""
        return math.prod(shape[: self.axis]) * self.outer


def _place_after_reshape(old: Sequence[int], place: _Place, new: Sequence[int]) -> _Place | None:
    """Memory keeps its order, so as many runs of values come before the batch as did."""
    if list(new[: place.axis + 1]) == list(old[: place.axis + 1]) and old[place.axis] == 1:
        return place
    before = place.runs_before(old)
    options = [
        _Place(axis, before // start)
        for axis, size in enumerate(new)
        if before % (start := math.prod(new[:axis])) == 0 and start * size % before == 0
    ]
    # Best is an axis of its own. The last one has the features.
    return min(
        options,
        key=lambda each: (new[each.axis] > 1, each.axis == len(new) - 1, each.outer),
        default=None,
    )


def with_batch_dimension(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same model, with the first axis of its input and outputs declared free."""
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.shape.dim:
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


class BatchTracker:
    """Gives one model a free batch. It raises a `ModelError` at a node that it has no rule for."""

    def __init__(self, model: onnx.ModelProto, image: InputSpec) -> None:
        self._model = copy.deepcopy(model)
        self._graph = graph = self._model.graph
        self._opset = opset_of(model)
        self._constants = {item.name: item for item in graph.initializer}
        self._places = {image.name: _Place(0)}
        self._nodes: list[NodeProto] = []
        self._node = NodeProto()
        self._rules: dict[str, Callable[[], _Place | list[_Place]]] = {
            **dict.fromkeys(_ELEMENTWISE.split(), self._elementwise),
            **dict.fromkeys(_BATCH_FIRST, self._batch_first),
            **dict.fromkeys([*_REDUCTIONS, "ArgMax", "ArgMin"], self._reduction),
            **dict.fromkeys(["Flatten", "Reshape"], self._reshape),
            **dict.fromkeys(["Squeeze", "Unsqueeze"], self._squeeze),
            **dict.fromkeys(["LayerNormalization", "RMSNormalization"], self._over_last_axes),
            **dict.fromkeys(["LogSoftmax", "Softmax"], self._softmax),
            **dict.fromkeys(["Concat", "TopK"], self._along_or_by_rows),
            "LpNormalization": lambda: self._along(-1),
            **dict.fromkeys(["Expand", "Tile"], self._repetition),
            **dict.fromkeys(["GatherElements", "ScatterElements"], self._by_element),
            **dict.fromkeys(["GatherND", "ScatterND"], self._by_coordinates),
            **dict.fromkeys(["Resize", "Upsample"], self._resize),
            **dict.fromkeys(["GRU", "LSTM"], self._recurrent),
            "CumSum": lambda: self._apart_from(self._numbers(1)),
            "Einsum": self._einsum,
            "Gather": self._gather,
            "Gemm": lambda: self._apart_from([1 - self._attribute("transA", 0)]),
            "MatMul": self._matrix_product,
            "Pad": self._padding,
            "Slice": self._slice,
            "Split": self._split,
            "Transpose": self._transpose,
        }
        self._shapes, self._computed = self._measured(image)
        self._one = self._integers([1])
        self._batch = self._add("Gather", self._add("Shape", image.name), self._integers([0]))

    def rewritten(self) -> onnx.ModelProto:
        for node in self._graph.node:
            self._node = node
            if any(name in self._places for name in names_read(node)):
                if node.op_type in ("Shape", "Size"):
                    self._become("Identity", self._integers(self._computed[node.output[0]]))
                else:
                    self._require(node.op_type in self._rules)
                    found = self._rules[node.op_type]()
                    places = found if isinstance(found, list) else [found] * len(node.output)
                    pairs = zip(node.output, places, strict=False)
                    self._places.update((name, place) for name, place in pairs if name)
            # A rule that has added all the nodes itself clears the operator.
            self._nodes += [node] if node.op_type else []
        for output in self._graph.output:
            if (result := self._placed(output.name, _Place(0))) != output.name:
                for node in self._nodes:
                    for names in node.input, node.output:
                        names[:] = [f"{n}/misplaced" if n == output.name else n for n in names]
                self._nodes.append(helper.make_node("Identity", [result], [output.name]))
        set_nodes(self._graph, self._nodes)
        keep_outputs(self._graph, [output.name for output in self._graph.output])
        return with_batch_dimension(self._model)

    def _measured(self, image: InputSpec) -> tuple[dict[str, list[int]], dict[str, Array]]:
        """From a run on one image: every shape, and the computed numbers that rules may ask for."""
        graph, probe = self._graph, copy.deepcopy(self._model)
        values = [image.name, *(name for node in graph.node for name in node.output if name)]
        shape_of = {name: f"free batch/shape of {name}" for name in values}
        probe.graph.node.extend(helper.make_node("Shape", [n], [shape_of[n]]) for n in values)
        with_options = {*_REDUCTIONS, "CumSum", "Pad", "Slice", "Squeeze", "Unsqueeze"}
        numbers = {n for node in graph.node if node.op_type in with_options for n in node.input[1:]}
        numbers |= {node.output[0] for node in graph.node if node.op_type in ("Shape", "Size")}
        wanted = [*numbers.intersection(values), *shape_of.values()]
        del probe.graph.output[:]
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
        found = dict(zip(wanted, run_once(probe, {image.name: image.noise(1)}), strict=True))
        shapes = {name: found[shape_of[name]].tolist() for name in values}
        return shapes | {name: list(item.dims) for name, item in self._constants.items()}, found

    # What the rules ask of the node that is being rewritten.

    def _require(self, condition: object) -> None:
        if not condition:
            node = self._node
            raise ModelError(f"the batch cannot pass the {node.op_type} of {node.output[0]}")

    def _attribute(self, name: str, default: Any = None) -> Any:
        return attribute_of(self._node, name, default)

    def _input(self, index: int) -> str:
        return self._node.input[index] if index < len(self._node.input) else ""

    def _shape(self, index: int = 0) -> list[int]:
        return self._shapes[self._input(index)]

    @property
    def _result_shape(self) -> list[int]:
        return self._shapes[self._node.output[0]]

    def _numbers(self, index: int, attribute: str = "") -> list[int]:
        """An input's, or those of the attribute that older opsets have in its place."""
        if not (name := self._input(index)):
            return list(self._attribute(attribute, []))
        self._require(name not in self._places)
        item = self._constants.get(name)
        return list(np.ravel(numpy_helper.to_array(item) if item else self._computed[name]))

    def _first(self) -> _Place:
        """The first input's place, where no other may have the batch."""
        self._require(not any(name in self._places for name in self._node.input[1:]))
        return self._places[self._input(0)]

    def _put(self, index: int, place: _Place) -> _Place:
        self._node.input[index] = self._placed(self._input(index), place)
        return place

    def _apart_from(self, axes: Iterable[int], count: int | None = 1) -> _Place:
        """Puts the batch of the first inputs on one axis, which the node does not work along."""
        names, rank = self._node.input[:count], len(self._shape())
        self._require(not any(name in self._places for name in self._node.input[len(names) :]))
        worked = {axis % rank for axis in axes}
        options = [self._places[name] for name in names if name in self._places]
        options = [
            each for each in (*options, *map(_Place, range(rank))) if each.axis not in worked
        ]
        self._require(options)
        for index in range(len(names)):
            self._put(index, options[0])
        return options[0]

    # What they add to the graph.

    def _integers(self, values: Any) -> str:
        name = f"free batch/constant {len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values, "i8"), name))
        return name

    def _add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"free batch/{kind} {len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def _become(self, kind: str, *inputs: str) -> None:
        self._node.op_type, self._node.input[:] = kind, inputs
        del self._node.attribute[:]

    def _open(self, shape: Sequence[int], axis: int) -> str:
        """A Reshape's target, which leaves one axis to be worked out."""
        return self._integers([*shape[:axis], -1, *shape[axis + 1 :]])

    def _placed(self, name: str, place: _Place) -> str:
        """The value with its batch there. One that has none is repeated for each image."""
        if (old := self._places.get(name)) == place:
            return name
        shape, (axis, outer) = self._shapes[name], place
        self._require(axis < len(shape) and shape[axis] % outer == 0 and 0 not in shape)

        def parted(value: str, before: int, rows: int, order: Sequence[int] = (0, 1, 2)) -> str:
            sizes = [before, rows, math.prod(shape) // before]
            return self._add("Reshape", value, self._integers([sizes[i] for i in order]))

        before, result = place.runs_before(shape), name
        if old is None and shape[axis] == 1:
            rows = self._add("Concat", self._batch, *[self._one] * (len(shape) - axis - 1), axis=0)
            result = self._add("Expand", name, rows)
        else:
            if old is None:
                rows = self._add("Concat", self._batch, self._one, axis=0)
                result = self._add("Expand", parted(name, before, 1), rows)
            elif (earlier := old.runs_before(shape)) != before:
                if earlier > 1:
                    result = self._add("Transpose", parted(result, earlier, -1), perm=[1, 0, 2])
                if before > 1:
                    result = parted(result, before, -1, (1, 0, 2))
                    result = self._add("Transpose", result, perm=[1, 0, 2])
            result = self._add("Reshape", result, self._open(shape, axis))
        self._shapes[result], self._places[result] = shape, place
        return result

    def _by_rows(self, name: str, *shape: int) -> str:
        """The value as `[batch, *shape]`."""
        return self._add("Reshape", self._placed(name, _Place(0)), self._integers([-1, *shape]))

    def _repeated(self, name: str, shape: Sequence[int], axis: int, times: int) -> str:
        """Each image's part of the batch's axis, several times over."""
        rest = list(shape[axis:])
        parts = self._add("Reshape", name, self._integers([*shape[:axis], -1, 1, *rest]))
        parts = self._add("Expand", parts, self._integers([times] + [1] * len(rest)))
        return self._add("Reshape", parts, self._open(shape, axis))

    def _into_own_rows(self, sizes: Any, steps: Any) -> None:
        """Moves each image's indices on by its row times `steps`. `sizes` are what they index."""
        shape = self._shape(1)
        self._require(self._opset >= 11)
        count = self._add("Reshape", self._batch, self._integers([]))
        rows = self._add("Range", self._integers(0), count, self._integers(1))
        rows = self._repeated(rows, [1] * len(shape), 0, shape[0])
        indices = self._add("Cast", self._input(1), to=onnx.TensorProto.INT64)
        # Some may count from the end.
        sizes = self._integers(sizes)
        indices = self._add("Mod", self._add("Add", indices, sizes), sizes)
        self._node.input[1] = self._add(
            "Add", indices, self._add("Mul", rows, self._integers(steps))
        )

    # The rules. Each changes the node as it must, and gives the place of its results.

    def _elementwise(self, own_axes: int = 0) -> _Place:
        """The batch keeps off the last `own_axes`, which do not broadcast."""
        if self._node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            return self._along(1) if self._shape(1) else self._first()
        names, sizes = self._node.input, self._result_shape
        shifts = {name: len(sizes) - len(self._shapes[name]) for name in names if name}
        found = [self._places[n].moved(shifts[n]) for n in names if n in self._places]
        found = [place for place in found if place.axis < len(sizes) - own_axes] or [_Place(0)]
        self._require(len(sizes) > own_axes)
        place = min(found, key=lambda each: (sizes[each.axis] > 1, each))
        place = place if len(set(found)) == 1 else _Place(place.axis)
        for index, name in enumerate(names):
            shape = [1] * shifts[name] + self._shapes[name] if name else []
            if not name or (name not in self._places and shape[place.axis] == 1):
                continue
            if shifts[name] > place.axis:
                name = self._add("Reshape", self._placed(name, _Place(0)), self._open(shape, 0))
                self._shapes[name], self._places[name], shifts[name] = shape, _Place(0), 0
            own = place.moved(-shifts[name])
            if (times := sizes[place.axis] // shape[place.axis]) > 1:
                self._require(place.outer == 1)
                names[index] = self._repeated(
                    self._placed(name, own), self._shapes[name], own.axis, times
                )
            else:
                names[index] = self._placed(name, own)
        return place

    def _matrix_product(self) -> _Place:
        self._require(min(len(self._shape(0)), len(self._shape(1))) > 1)
        # Against a plain matrix, only the axis that is summed over cannot have the batch.
        if self._input(1) not in self._places and len(self._shape(1)) == 2:
            return self._apart_from([-1])
        return self._elementwise(own_axes=2)

    def _einsum(self) -> _Place:
        given, _, result = self._attribute("equation").replace(" ", "").partition("->")
        self._require("." not in given)
        terms = list(zip(self._node.input, given.split(","), strict=True))
        found = {
            (term[place.axis], place.outer)
            for name, term in terms
            if (place := self._places.get(name))
        }
        letter, outer = min(found)
        self._require(len(found) == 1 and letter in result)
        for index, (_, term) in enumerate(terms):
            if letter in term:
                self._put(index, _Place(term.index(letter), outer))
        return _Place(result.index(letter), outer)

    def _batch_first(self) -> _Place:
        return self._apart_from(range(1, len(self._shape())), _BATCH_FIRST[self._node.op_type])

    def _recurrent(self) -> list[_Place]:
        self._require(not self._input(4) and not self._attribute("layout"))
        for index in filter(self._input, (0, 5, 6)):
            self._put(index, _Place(1))
        return [_Place(2), _Place(1), _Place(1)]

    def _along(self, default: int) -> _Place:
        return self._apart_from([self._attribute("axis", default)])

    def _along_or_by_rows(self) -> _Place:
        """A vector has no other axis for the batch, so each image's becomes a row of a matrix."""
        node = self._node
        count = len(node.input) if node.op_type == "Concat" else 1
        if len(self._shape()) > 1:
            return self._apart_from([self._attribute("axis", -1)], count)
        self._require(not any(name in self._places for name in node.input[count:]))
        by_rows = copy.copy(node)
        for index, name in enumerate(node.input[:count]):
            by_rows.input[index] = self._by_rows(name, *self._shapes[name])
        by_rows.ClearField("attribute")
        by_rows.attribute.extend(item for item in node.attribute if item.name != "axis")
        by_rows.attribute.append(helper.make_attribute("axis", 1))
        by_rows.output[:] = [f"{name}/rows" for name in node.output]
        self._nodes.append(by_rows)
        for rows, name in zip(by_rows.output, node.output, strict=True):
            self._nodes.append(helper.make_node("Reshape", [rows, self._integers([-1])], [name]))
        node.op_type = ""
        return _Place(0)

    def _over_last_axes(self, default: int = -1) -> _Place:
        rank = len(self._shape())
        return self._apart_from(range(self._attribute("axis", default) % rank, rank))

    def _softmax(self) -> _Place:
        return self._along(-1) if self._opset >= 13 else self._over_last_axes(1)

    def _split(self) -> _Place:
        return self._reshape() if len(self._node.output) == 1 else self._along(0)

    def _by_element(self) -> _Place:
        return self._apart_from([self._attribute("axis", 0)], None)

    def _reduction(self) -> _Place:
        rank = len(self._shape())
        if self._node.op_type.startswith("Arg"):
            axes = [self._attribute("axis", 0)]
        else:
            axes = self._numbers(1, "axes") or list(range(rank))
        place = self._apart_from(axes)
        gone = [] if self._attribute("keepdims", 1) else axes
        return place.moved(-sum(int(axis % rank < place.axis) for axis in gone))

    def _padding(self) -> _Place:
        pads, axes = self._numbers(1, "pads"), self._numbers(3) or range(len(self._shape()))
        return self._apart_from(axis for i, axis in enumerate(axes) if any(pads[i :: len(axes)]))

    def _transpose(self) -> _Place:
        order, place = self._attribute("perm", range(len(self._shape()))[::-1]), self._first()
        return _Place(list(order).index(place.axis), place.outer)

    def _reshape(self) -> _Place:
        place = _place_after_reshape(self._shape(), self._first(), self._result_shape)
        self._require(place and 0 not in self._result_shape)
        assert place
        self._become("Reshape", self._input(0), self._open(self._result_shape, place.axis))
        return place

    def _squeeze(self) -> _Place:
        """An axis that the batch has to itself stays so, wherever other axes of one come or go."""
        place, axes = self._first(), self._numbers(1, "axes")
        old, new = len(self._shape()), len(self._result_shape)
        named = {axis % max(old, new) for axis in axes}
        others = [axis for axis in range(max(old, new)) if axis not in named]
        if not axes or self._shape()[place.axis] > 1 or (new < old and place.axis in named):
            return self._reshape()
        return _Place(others[place.axis] if new > old else others.index(place.axis))

    def _repetition(self) -> _Place:
        old, new = self._shape(), self._result_shape
        own = self._first()
        place = own.moved(len(new) - len(old))
        if (times := new[place.axis] // old[own.axis]) > 1:
            own = self._put(0, _Place(own.axis))
            place = _Place(place.axis)
            self._node.input[0] = self._repeated(self._input(0), old, own.axis, times)
        target = list(new)
        if self._node.op_type == "Tile":
            target = [size // part for size, part in zip(new, old, strict=True)]
        target[place.axis] = 1
        self._node.input[1] = self._integers(target)
        return place

    def _slice(self) -> _Place:
        old, new, starts = self._shape(), self._result_shape, self._numbers(1, "starts")
        axes = [axis % len(old) for axis in self._numbers(3, "axes") or range(len(starts))]
        ends, steps = self._numbers(2, "ends"), self._numbers(4) or [1] * len(axes)
        pairs = zip(axes, steps, strict=True)
        place = self._apart_from(axis for axis, step in pairs if old[axis] != new[axis] or step < 0)
        if place.axis in axes:
            self._require(self._opset >= 10)
            index = axes.index(place.axis)
            starts[index], ends[index], steps[index] = 0, np.iinfo(np.int32).max, 1
            self._node.input[1:] = [self._integers(each) for each in (starts, ends, axes, steps)]
        return place

    def _resize(self) -> _Place:
        shape = self._result_shape
        self._require(self._shape()[0] == shape[0])
        place = self._apart_from(range(1, len(shape)))
        if self._input(3):
            axes = [axis % len(shape) for axis in self._attribute("axes", range(len(shape)))]
            if 0 in axes:
                self._require(axes[0] == 0)
                rows = self._add("Mul", self._batch, self._integers(shape[0]))
                rest = self._integers([shape[axis] for axis in axes[1:]])
                self._node.input[3] = self._add("Concat", rows, rest, axis=0)
        return place

    def _gather(self) -> _Place:
        shape, picks = self._shape(), self._shape(1)
        axis = self._attribute("axis", 0) % len(shape)
        data, indices = (self._places.get(name) for name in self._node.input)
        if data and not indices:
            if axis == data.axis and shape[axis] == math.prod(picks) == 1:
                return self._reshape()
            # A flat tensor, which as_strided is exported to read, has no other axis for the batch.
            if len(shape) > 1:
                data = self._apart_from([axis])
                return data.moved(len(picks) - 1 if axis < data.axis else 0)
        if data and indices and axis == 0 and len(picks) == 1:
            # One kernel, where moving the indices takes four more. SSD does this for each class.
            width = math.prod(shape[1:])
            table = self._by_rows(self._input(0), shape[0], width)
            rows = self._by_rows(self._input(1), *picks, 1)
            rows = self._add("Expand", rows, self._integers([1, 1, width]))
            picked = self._add("GatherElements", table, rows, axis=1)
            self._become("Reshape", picked, self._open(self._result_shape, 0))
            return _Place(0)
        if data:
            self._put(0, _Place(axis))
            indices = self._put(1, _Place(0))
            self._into_own_rows(shape[axis], shape[axis])
        assert indices
        return indices.moved(axis)

    def _by_coordinates(self) -> _Place:
        shape, depth = self._shape(), self._shape(1)[-1]
        self._require(len(self._shape(1)) > 1)
        for index in range(len(self._node.input)):
            self._put(index, _Place(0))
        if not self._attribute("batch_dims"):
            self._into_own_rows(shape[:depth], [shape[0]] + [0] * (depth - 1))
        return _Place(0)
