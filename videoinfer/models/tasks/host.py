"""Models whose whole outputs come to the host: as they are, or for a user's own head."""

from collections.abc import Callable, Sequence

import numpy as np

from ...devices.base import Array
from ...errors import ModelError, describe_failure
from ...results import encoder
from ..custom import Head
from ..preprocess import RoiTable
from ..probe import ProbeOutputs
from ..settings import HeightWidth, Settings
from .base import GpuBatch, Output, RowPredictions, Task
from .detect import Nms


class RawTask(Task):
    """Answers with the output tensors as they are."""

    def __init__(self, probe: ProbeOutputs) -> None:
        self.settings = probe.settings.over(Settings(resize="stretch"))
        self._output_names = probe.output_names

    def launch(self, batch: GpuBatch) -> Callable[[], Output]:
        staged = []
        for index, output in enumerate(batch.outputs):
            shape = (len(batch.rows), *output.shape[1:])
            staged.append(batch.stream.pinned(f"raw {index}", shape, output.dtype))
            batch.stream.download(output, staged[-1], "tensors")
        return lambda: self.read(batch.rows, staged, batch.size)

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> Output:
        return [
            {"tensors": dict(zip(self._output_names, arrays, strict=True))}
            for arrays in _copies_by_row(outputs, len(rows))
        ]


class CustomTask(RawTask):
    """Gives each image's outputs to a user's `Head`."""

    def __init__(self, probe: ProbeOutputs, head: type[Head]) -> None:
        self.finds_objects = head.finds_objects
        resize = Settings(resize="letterbox" if head.finds_objects else "stretch")
        self.settings = probe.settings.over(resize)
        self.names = self.settings.names or ()
        if head.finds_objects and not self.names:
            raise ModelError(f"{head.__name__} finds objects, so the model needs names")
        self.nms = Nms(self.settings, self.names, needs_nms=True) if self.finds_objects else None
        self.uses = ("names",) + ("confidence", "labels", "nms_iou", "max_objects") * bool(self.nms)
        try:
            self._head = head(self.names)
        except Exception as error:
            raise ModelError(describe_failure(error)) from error

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> Output:
        predictions: RowPredictions = []
        for arrays in _copies_by_row(outputs, len(rows)):
            try:
                predictions.append(self._checked(self._head.decode(arrays)))
            except Exception as error:
                predictions.append(error)
        if self.nms is None:
            return predictions
        nothing = np.zeros((0, 6), np.float32)
        candidates = [item["boxes"] if isinstance(item, dict) else nothing for item in predictions]
        found = self.nms.found(self.nms.tables(rows, candidates))[0]
        found.failures = [item if isinstance(item, Exception) else None for item in predictions]
        return found

    def _checked(self, answer: object) -> dict[str, object] | None:
        name = f"{type(self._head).__name__}.decode"
        if answer is None:
            return None
        if self.nms is None:
            if not isinstance(answer, dict):
                raise ModelError(f"{name} must return a dict or None, not {type(answer).__name__}")
            encoder.encode(answer)
            return answer
        boxes = np.array(answer, np.float32, ndmin=2) if np.size(answer) else np.zeros((0, 6), "f4")  # type: ignore[arg-type]
        known = boxes.shape[1:] == (6,) and np.isin(boxes[:, 5], range(len(self.names))).all()
        if not (known and np.isfinite(boxes).all()):
            raise ModelError(f"{name} must return rows of x0, y0, x1, y1, score and class number")
        return {"boxes": boxes[boxes[:, 4] > self.nms.confidence]}


def _copies_by_row(outputs: Sequence[Array], row_count: int) -> list[list[Array]]:
    """The next batch overwrites the outputs, and users may keep what they are given."""
    return [[np.array(output[row]) for output in outputs] for row in range(row_count)]
