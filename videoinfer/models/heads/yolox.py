"""YOLOX: `[cells, 5 + classes]`, with boxes relative to their cells or already decoded."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ...devices.base import Tensor
from ...engines.base import Array
from ..settings import Settings
from .base import CandidateBuffers, ProbeOutputs, centred, grid_strides
from .centred import YoloV5Head


def has_cell_offsets(trial: ProbeOutputs) -> bool:
    """Offsets scatter around zero; decoded centres climb across the whole input."""
    return bool(np.median(np.abs(trial.outputs[0][:, :2])) < trial.size[0] / 16)


@functools.cache
def _cells(size: tuple[int, int], strides: tuple[int, ...]) -> Array:
    """The column, row and stride of each cell."""
    levels = []
    for stride in strides:
        rows, columns = np.indices((-(-size[0] // stride), -(-size[1] // stride))).reshape(2, -1)
        levels.append(np.column_stack([columns, rows, np.full(len(rows), stride)]))
    return np.concatenate(levels).astype(np.float32)


class YoloxHead(YoloV5Head):
    defaults = Settings(resize="letterbox_top_left", channels="bgr", scale=1.0)

    def __init__(self, trial: ProbeOutputs) -> None:
        shape = trial.outputs[0].shape
        strides = grid_strides(trial.size, shape[0]) if len(shape) == 2 else None
        trial.require(strides and shape[1] > 5, "[batch, grid cells, 5 + classes]")
        self.class_count = shape[1] - 5
        self._field_count = shape[1]
        self.adds_cells = has_cell_offsets(trial)
        self._strides = strides if self.adds_cells else None

    def launch(
        self, buffers: CandidateBuffers, outputs: Sequence[Tensor], size: tuple[int, int]
    ) -> None:
        if self._strides is None:
            super().launch(buffers, outputs, size)
        else:
            cells = buffers.stream.device.constant(_cells(size, self._strides))
            buffers.launch("decode_yolox", outputs[0], cells)

    def _decode(self, outputs: Sequence[Array], size: tuple[int, int], confidence: float) -> Array:
        if self._strides is None:
            return super()._decode(outputs, size, confidence)
        likely = outputs[0][:, 4] > confidence
        table, cells = outputs[0][likely], _cells(size, self._strides)[likely]
        return centred(
            (table[:, :2] + cells[:, :2]) * cells[:, 2:],
            np.exp(table[:, 2:4]) * cells[:, 2:],
            table[:, 4] * table[:, 5:].max(axis=1),
            table[:, 5:].argmax(axis=1),
        )
