"""A whole new engine, in one file: ONNX's own evaluator, which is written in NumPy."""

from typing import ClassVar

import numpy as np
from onnx.reference import ReferenceEvaluator

from videoinfer.engines.base import Engine, TensorSpec


class NumpyEngine(Engine):
    """Runs a network as it was exported, on the CPU."""

    name = "numpy"
    platforms = ("cpu",)
    auto_ranks: ClassVar = {"cpu": 1}

    def __init__(self, network, options, device):
        super().__init__(network, options, device)
        self._evaluator, self._input = ReferenceEvaluator(network.model), network.input.name

    def output_specs(self, shape):
        rows = self.batch_sizes[0]
        arrays = self._evaluate(np.zeros((rows, *shape), self.input_dtype))
        return [
            TensorSpec.of(name, array.shape, array.dtype, rows)
            for name, array in zip(self._evaluator.output_names, arrays, strict=True)
        ]

    def run(self, images, outputs, stream):
        for output, array in zip(outputs, self._evaluate(images.array), strict=True):
            output.array[...] = array

    def _evaluate(self, images):
        return self._evaluator.run(None, {self._input: images})
