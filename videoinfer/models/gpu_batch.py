"""The work around an engine on a GPU, in a form that the engine can make part of its CUDA graph."""

from collections.abc import Sequence

import numpy as np

from ..devices.base import Tensor
from ..devices.gpu import GpuStream
from ..engines.base import EngineBatch
from .preprocess import ROI, PreprocessKernel, has_effects, upload_packed_rows
from .settings import HeightWidth
from .tasks.base import SELECTION, Collect, GpuBatch, Selection, SharedTask, Task


class StagedBatch(EngineBatch[Collect | None]):
    """Preprocessing and postprocessing for one stream, input size and number of rows.

    All that varies from batch to batch is in two tables, which `stage` writes to pinned memory.
    A task that is not a `SharedTask` is left out, for the caller to launch.

    Attributes:
        table: The device's copy of the rows.
    """

    def __init__(
        self,
        stream: GpuStream,
        size: HeightWidth,
        tensors: tuple[Tensor, Sequence[Tensor]],
        preprocess: PreprocessKernel,
        task: Task,
    ) -> None:
        self.images, self.outputs = tensors
        self._stream, self._size, self._preprocess = stream, size, preprocess
        self._task = task if isinstance(task, SharedTask) else None
        self._count = count = self.images.shape[0]
        # The rows come first and the selections behind them, so that one copy takes both.
        lines = count + -(-count * SELECTION.size // ROI.itemsize), ROI.itemsize
        self._staged = stream.pinned("batch", lines, np.uint8)
        self._tables = stream.scratch("batch", lines, np.uint8)
        self.table = self._tables.rows(0, count)
        self._selections = self._tables.rows(count, lines[0] - count)
        self._bytes = self._staged.data.cast("B")
        self._no_selection = Selection().packed(stream.device)

    def stage(self, rows: bytes = b"", selections: bytes = b"") -> None:
        """Set the packed rows of the next batch. The rest are padding, which reads no picture."""
        padding = self._count - len(rows) // ROI.itemsize
        content = b"".join(
            [rows, bytes(padding * ROI.itemsize), selections, self._no_selection * padding]
        )
        self._bytes[: len(content)] = content
        if has_effects(rows):
            # Few pictures have any, so they get a launch of their own and no graph.
            table = upload_packed_rows(self._stream, rows)
            self._preprocess.launch(self._stream, table, self.images)
        elif rows:
            self._stream.follow_pictures()

    def before(self) -> None:
        self._stream.upload(self._staged, self._tables, "parameters")
        self._preprocess.launch(self._stream, self.table, self.images)

    def after(self) -> Collect | None:
        if not self._task:
            return None
        blank = np.zeros(self._count, ROI)
        batch = GpuBatch(self._stream, self.table, blank, self.outputs, self._size)
        return self._task.queue(batch, self._selections)
