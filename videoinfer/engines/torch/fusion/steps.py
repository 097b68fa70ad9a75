"""A program's calls as a graph, in which rules find patterns once every shape is known."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor

from ..mixing import WeightedLayer
from ..operators.registry import OnnxNode, TorchOp
from .views import ViewChain, ViewStep

# It gives the calls that take this one's place and make its outputs, or None to keep it.
StepRule = Callable[["StepGraph", "TorchCall"], Sequence["TorchCall"] | None]
VIEWS = (
    "Expand Flatten Gather Identity Reshape Slice Split Squeeze Transpose Unsqueeze View".split()
)


@dataclass(eq=False)
class TorchCall:
    """One call of a program, by the names of its values. `last_reads` are freed after it.

    Attributes:
        operator: The ONNX operator that it stands for, or the name of a fused one.
        keywords: The values that it is given by keyword.
        options: Its other keywords.
    """

    operator: str
    call: TorchOp
    inputs: list[str]
    outputs: list[str]
    keywords: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    proto: onnx.NodeProto | None = None
    last_reads: list[str] = field(default_factory=list)

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *self.keywords.values()]


class ValueType(NamedTuple):
    """The shape and element type of a program's value."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Origin(NamedTuple):
    """A value as views of an earlier one, times a number, and perhaps in a wider type."""

    name: str
    views: tuple[ViewStep, ...] = ()
    scale: float = 1


class StepGraph:
    """The calls of a program that is being rewritten. Those that lose their readers go.

    Attributes:
        known: The values that do not depend on the images or the weights.
        rows: The batch's size.
        is_mixable: Whether each layer that reads weights must stay a call of its own.
    """

    def __init__(
        self,
        steps: list[TorchCall],
        outputs: Sequence[str],
        types: dict[str, ValueType],
        known: Mapping[str, Tensor | None],
        *,
        opset: int,
        rows: int,
        is_mixable: bool,
    ) -> None:
        self.steps, self.types, self.known = steps, types, known
        self.opset, self.rows, self.is_mixable = opset, rows, is_mixable
        self._outputs, self._numbers = outputs, count()
        self._added: list[TorchCall] = []
        self._prune()

    def apply(self, rule: StepRule, *operators: str) -> None:
        """Try the rule on each call of these operators."""
        steps, is_changed = [], False
        for step in self.steps:
            self._added = []
            if step.operator not in operators or (replacement := rule(self, step)) is None:
                steps.append(step)
                continue
            steps += [*self._added, *replacement]
            self._producers.update({name: new for new in replacement for name in new.outputs})
            is_changed = True
        if is_changed:
            self.steps = steps
            self._prune()

    def _prune(self) -> None:
        needed, steps = set(self._outputs), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                needed.difference_update(step.outputs)
                needed.update(step.reads)
                steps.append(step)
        self.steps = steps[::-1]
        self._producers = {name: step for step in steps for name in step.outputs}
        self._reads = Counter([*self._outputs, *(name for step in steps for name in step.reads)])
        self._first_readers = {name: step for step in steps for name in step.reads}

    def shape(self, name: str) -> tuple[int, ...]:
        return self.types[name].shape

    def producer(self, name: str, *operators: str) -> TorchCall | None:
        """The call that makes a value, if it is one of these operators."""
        step = self._producers.get(name)
        return step if step and step.operator in operators else None

    def sole_producer(self, name: str, *operators: str) -> TorchCall | None:
        """Likewise, if only one call reads the value."""
        return self.producer(name, *operators) if self._reads[name] == 1 else None

    def first_reader(self, name: str) -> TorchCall | None:
        return self._first_readers.get(name)

    def can_absorb(self, step: TorchCall) -> bool:
        """Whether a fusion may take it in: a mixed batch must reach each layer with weights."""
        return not (self.is_mixable and isinstance(step.call, WeightedLayer))

    def node(self, step: TorchCall) -> OnnxNode:
        """For its attributes and constants."""
        assert step.proto
        inputs = [self.known.get(name) for name in step.proto.input]
        return OnnxNode(step.proto, self.opset, inputs, [value is not None for value in inputs])

    def uncast(self, name: str) -> str:
        """The value that it is a cast of, from one float to another. Otherwise itself."""
        while (cast := self.producer(name, "Cast")) and all(
            self.types[value].dtype.is_floating_point for value in (name, cast.inputs[0])
        ):
            name = cast.inputs[0]
        return name

    def number(self, name: str) -> float | None:
        value = self.known.get(name)
        is_one = value is not None and value.numel() == 1 and value.is_floating_point()
        return float(value) if value is not None and is_one else None

    def unscaled(self, name: str) -> tuple[str, float] | None:
        """The value and the positive number that it is the product of."""
        step = self.producer(name, "Mul", "Div")
        if not step or not self.can_absorb(step):
            return None
        x, factor = step.inputs
        if step.operator == "Mul" and x in self.known:
            x, factor = factor, x
        number = self.number(factor)
        if number is None or not 0 < number < math.inf or self.shape(x) != self.shape(name):
            return None
        return x, number if step.operator == "Mul" else 1 / number

    def views_to(self, name: str) -> tuple[str, Sequence[ViewStep]] | None:
        """The value that it is a view of, and how."""
        step = self.producer(name, *VIEWS)
        if not step or len(step.inputs) != 1:
            return None
        [source], call, index = step.inputs, step.call, step.outputs.index(name)
        if isinstance(call, ViewChain):
            return source, call.steps
        part = (lambda x: call(x)[index]) if step.operator == "Split" else call
        view = ViewStep.of(part, self.shape(source))
        return (source, [view]) if view else None

    def origin(self, name: str, *, through_scales: bool = False) -> Origin:
        """As far back as views and casts lead, but to no wider type."""
        best = origin = Origin(name)
        while True:
            if (uncast := self.uncast(origin.name)) != origin.name:
                origin = origin._replace(name=self._producers[origin.name].inputs[0])
            elif viewed := self.views_to(uncast):
                origin = Origin(viewed[0], (*viewed[1], *origin.views), origin.scale)
            elif through_scales and (scaled := self.unscaled(uncast)):
                origin = Origin(scaled[0], origin.views, origin.scale * scaled[1])
            else:
                return best
            if self.types[origin.name].dtype.itemsize <= self.types[best.name].dtype.itemsize:
                best = origin

    def new_value(self, shape: Sequence[int], dtype: torch.dtype) -> str:
        name = f"fused value {next(self._numbers)}"
        self.types[name] = ValueType(tuple(shape), dtype)
        return name

    def view_call(
        self, origin: Origin, *calls: Callable[[Tensor], Tensor], output: str = ""
    ) -> TorchCall:
        """The origin's views, and then these. Its scale is left out."""
        views = list(origin.views)
        for call in calls:
            view = ViewStep.of(call, views[-1].shape if views else self.shape(origin.name))
            assert view
            views.append(view)
        output = output or self.new_value(views[-1].shape, self.types[origin.name].dtype)
        return TorchCall("View", ViewChain(views), [origin.name], [output])

    def viewed(self, origin: Origin, *calls: Callable[[Tensor], Tensor]) -> str:
        """The result of that call, which is put before those that the running rule gives."""
        self._added.append(self.view_call(origin, *calls))
        return self._added[-1].outputs[0]
