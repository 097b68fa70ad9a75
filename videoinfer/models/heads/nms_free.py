"""YOLOv10, YOLO26 and exports with NMS built in: `[objects, 6]` of corners, score and class."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...devices.base import Tensor
from ...engines.base import Array
from ...errors import ModelError
from .base import BoxHead, CandidateBuffers, ProbeOutputs, box_scale, centred


class NmsFreeHead(BoxHead):
    needs_nms = False
    has_centres = False
    fields_first = False

    def __init__(self, trial: ProbeOutputs) -> None:
        output = trial.outputs[0]
        width = 6 + trial.extra_fields
        trial.require(output.ndim == 2 and output.shape[1] == width, f"[batch, objects, {width}]")
        if not trial.settings.names:
            raise ModelError("its output does not show how many classes it has. Set names.")
        self.class_count = len(trial.settings.names)
        self.normalized = trial.has_normalized(output[:, :4])

    def launch(
        self, buffers: CandidateBuffers, outputs: Sequence[Tensor], size: tuple[int, int]
    ) -> None:
        scale = box_scale(self.normalized, size)
        layout = np.int32(outputs[0].shape[2]), np.int32(self.has_centres)
        buffers.launch("decode_listed", outputs[0], *layout, *scale)

    def _decode(self, outputs: Sequence[Array], size: tuple[int, int], confidence: float) -> Array:
        table, scale = outputs[0], box_scale(self.normalized, size)
        anchors = np.arange(len(table), dtype=np.float32)
        columns = (
            table[:, :2] * scale,
            table[:, 2:4] * scale,
            table[:, 4],
            table[:, 5].round(),
            anchors,
        )
        return centred(*columns) if self.has_centres else np.column_stack(columns)
