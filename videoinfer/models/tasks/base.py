"""What turns a batch of outputs into results, on a GPU and on the CPU."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...devices.base import Shape, Tensor
from ...devices.gpu import GpuStream
from ...engines.base import Array
from ...errors import ModelError, SettingsError
from ...results import Objects, Prediction
from ...util.options import unknown
from ..coco import COCO_NAMES
from ..heads.base import ProbeOutputs
from ..roi_table import RoiTable
from ..settings import Settings

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class BatchObjects:
    """The objects of some rows of a batch, end to end, and how many each row has."""

    objects: Objects
    counts: NDArray[np.int64]
    # For a user's head, what it raised on each row.
    failures: Sequence[Exception | None] = ()
    _starts: list[int] | None = None

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: slice) -> BatchObjects:
        starts = self._starts = self._starts or [0, *accumulate(self.counts.tolist())]
        first, last, _ = rows.indices(len(self.counts))
        objects = self.objects[starts[first] : starts[last]]
        return BatchObjects(objects, self.counts[rows], self.failures[rows])


# An exception stands for a row that a user's head could not read.
Answers = list[Prediction | Exception | None]
Output = BatchObjects | Answers


@dataclass(frozen=True, slots=True)
class GpuBatch:
    """A batch whose outputs are on their way. `table` is the device's copy of `rows`."""

    stream: GpuStream
    table: Tensor
    rows: RoiTable
    outputs: Sequence[Tensor]
    size: tuple[int, int]

    @property
    def half(self) -> bool:
        return bool(self.outputs[0].dtype == np.float16)

    def result(self, name: str, shape: Shape, dtype: DTypeLike) -> tuple[Tensor, Array]:
        """Device memory for a kernel to fill, and the host memory to download it to."""
        return self.stream.scratch(name, shape, dtype), self.stream.pinned(name, shape, dtype)


class Task(ABC):
    """Reads one kind of model. Safe on several threads.

    Attributes:
        settings: The model's, with this task's defaults filled in.
        names: Of the classes, if there are any.
    """

    finds_objects = False
    settings: Settings
    names: tuple[str, ...] = ()

    @abstractmethod
    def __init__(self, trial: ProbeOutputs, metadata: Mapping[str, str]) -> None:
        """Raises ModelError if the outputs do not suit the task."""

    @abstractmethod
    def launch(self, batch: GpuBatch) -> Callable[[], Output]:
        """Queue the kernels and downloads. Call what it returns after waiting for the stream."""

    @abstractmethod
    def read(self, rows: RoiTable, outputs: Sequence[Array], size: tuple[int, int]) -> Output:
        """The same on the CPU. Outputs may have more rows than the table."""

    def disagreement(
        self, found: Sequence[Array], expected: Sequence[Array], size: tuple[int, int]
    ) -> str | None:
        """How an engine's outputs for one image plainly differ from the reference's, if so."""
        for ours, theirs in zip(found, expected, strict=True):
            wide = theirs.astype(np.float32)
            gap, scale = (float(np.sqrt(np.square(x).sum())) for x in (ours - wide, wide))
            if gap > 0.2 * scale + 1e-3 * np.sqrt(theirs.size):
                return f"an output is off by {gap / max(scale, 1e-9):.0%} of its size"
        return None


def class_names(settings: Settings, class_count: int) -> tuple[str, ...]:
    if settings.names:
        if len(settings.names) != class_count:
            reading = f"head {settings.head!r}" if settings.head else f"task {settings.task!r}"
            raise ModelError(
                f"it has {len(settings.names)} class names, but read with {reading} its output "
                f"has {class_count} classes. Correct names, head or task."
            )
        return settings.names
    if class_count == len(COCO_NAMES) and settings.head:
        log.warning(
            "%s names no classes; taking its 80 as COCO's. Set names otherwise.", settings.name
        )
        return COCO_NAMES
    log.warning("%s names no classes, so their numbers serve as labels. Set names.", settings.name)
    return tuple(map(str, range(class_count)))


def wanted_classes(names: Sequence[str], labels: Sequence[str] | None) -> NDArray[np.uint8]:
    """A 1 for each class that is among the labels, or for all if there are none."""
    for label in labels or ():
        if label not in names:
            raise SettingsError(unknown("label", label, names))
    return np.isin(names, labels or names).astype(np.uint8)


def require_floats(trial: ProbeOutputs, outputs: Sequence[Any]) -> None:
    types = {output.dtype for output in outputs}
    trial.require(types in ({np.dtype("f4")}, {np.dtype("f2")}), "float32 or float16 outputs")
