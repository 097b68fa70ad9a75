"""What turns a batch of outputs into results, on a GPU and on the CPU."""

import logging
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate, pairwise
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...devices.base import Array, Shape, Tensor
from ...devices.gpu import GpuDevice, GpuStream
from ...errors import ModelError, SettingsError
from ...results import Objects, Prediction, join_objects
from ...util.options import unknown
from ..heads import threshold_logit
from ..preprocess import RoiTable
from ..probe import ProbeOutputs
from ..settings import HEADS, TASKS, HeightWidth, Settings

log = logging.getLogger(__name__)

# In the order that YOLO models number them.
COCO_NAMES = tuple(
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,"
    "backpack,umbrella,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,"
    "baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,cup,fork,knife,spoon,bowl,"
    "banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,"
    "oven,toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,hair drier,"
    "toothbrush".split(",")
)
# torchvision and RF-DETR number them as COCO's annotations do, with gaps.
_COCO_IDS, _UNUSED_COCO_IDS = 91, (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_HEADS_WITH_BACKGROUND = "sigmoid_detr", "labels_boxes_scores"


@dataclass(slots=True, eq=False)
class BatchObjects:
    """The objects of some rows of a batch, end to end, and how many each row has."""

    objects: Objects
    counts: NDArray[np.int64]
    # For a user's head, what it raised on each row.
    failures: Sequence[Exception | None] = ()

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: slice) -> "BatchObjects":
        first, last, _ = rows.indices(len(self.counts))
        return cast(BatchObjects, split_output(self, [first, last - first])[1])


# An exception stands for a row that a user's head could not read.
RowPredictions = list[Prediction | Exception | None]
Output = BatchObjects | RowPredictions
_OBJECT_FIELDS = [field.name for field in fields(Objects)]


def split_output(output: Output, lengths: Sequence[int]) -> list[Output]:
    """Split into runs of so many rows, in a fraction of the time that slicing each would take."""
    bounds = [0, *accumulate(lengths)]
    runs = [slice(*ends) for ends in pairwise(bounds)]
    if isinstance(output, list):
        return [output[run] for run in runs]
    starts = [0, *accumulate(output.counts.tolist())]
    spans = [slice(starts[first], starts[last]) for first, last in pairwise(bounds)]

    def cut(column: Any) -> list[Any]:
        if isinstance(column, dict):
            return [{name: array[span] for name, array in column.items()} for span in spans]
        return [None] * len(spans) if column is None else [column[span] for span in spans]

    objects = map(Objects, *[cut(getattr(output.objects, name)) for name in _OBJECT_FIELDS])
    counts, failures = output.counts, output.failures
    return [
        BatchObjects(own, counts[run], failures[run])
        for own, run in zip(objects, runs, strict=True)
    ]


def join_outputs(parts: Sequence[Output]) -> Output:
    """Concatenate one or more outputs of one kind."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], list):
        return [answer for part in cast(Sequence[RowPredictions], parts) for answer in part]
    found = cast(Sequence[BatchObjects], parts)
    failures = [item for part in found for item in part.failures or [None] * len(part)]
    return BatchObjects(
        join_objects([part.objects for part in found]),
        np.concatenate([part.counts for part in found]),
        failures if any(failures) else (),
    )


@dataclass(frozen=True, slots=True)
class GpuBatch:
    """A batch whose outputs are on their way. `table` is the device's copy of `rows`."""

    stream: GpuStream
    table: Tensor
    rows: RoiTable
    outputs: Sequence[Tensor]
    size: HeightWidth

    @property
    def half(self) -> bool:
        return bool(self.outputs[0].dtype == np.float16)

    def result(self, name: str, shape: Shape, dtype: DTypeLike) -> tuple[Tensor, Array]:
        """Device memory for a kernel to fill, and the host memory to download it to."""
        return self.stream.scratch(name, shape, dtype), self.stream.pinned(name, shape, dtype)


class Task(ABC):
    """Postprocesses one kind of model's outputs. Safe on several threads.

    Attributes:
        settings: The model's, with this task's defaults filled in.
        names: Of the classes, if there are any.
        uses: The task-specific settings that it reads. The others of that kind are refused.
        implies: Settings that it does not read, each with the value that says what it does.
        needs_normalization: Whether mean and std must be stated, since no default is safe.
        default_size: For a model with free height and width, in place of 640.
    """

    finds_objects = False
    settings: Settings
    names: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    implies = Settings()
    needs_normalization = False
    default_size: ClassVar[HeightWidth | None] = None

    @classmethod
    def for_outputs(cls, probe: ProbeOutputs) -> "type[Task]":
        """The class that reads these outputs, for a task that has several."""
        return cls

    @abstractmethod
    def __init__(self, probe: ProbeOutputs) -> None:
        """Raises ModelError if the outputs do not suit the task."""

    @abstractmethod
    def launch(self, batch: GpuBatch) -> Callable[[], Output]:
        """Queue the kernels and downloads. Call what it returns after waiting for the stream."""

    @abstractmethod
    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> Output:
        """The same on the CPU. Outputs may have more rows than the table."""

    def misreading(self, probe: ProbeOutputs) -> str | None:
        """What in the outputs' values contradicts this task, and the fix."""
        return None

    def disagreement(
        self, found: Sequence[Array], expected: Sequence[Array], size: HeightWidth
    ) -> str | None:
        """How an engine's outputs for one image plainly differ from the reference's, if so."""
        for ours, theirs in zip(found, expected, strict=True):
            wide = theirs.astype(np.float32)
            gap, scale = (float(np.sqrt(np.square(x).sum())) for x in (ours - wide, wide))
            if gap > 0.2 * scale + 1e-3 * np.sqrt(theirs.size):
                return f"an output is off by {gap / max(scale, 1e-9):.0%} of its size"
        return None


class Selection(NamedTuple):
    """What a model keeps of a row's outputs: `struct Selection` of kernels/common.cuh."""

    wanted: NDArray[np.uint8] | None = None
    threshold: float = math.inf
    iou_limit: float = 0
    agnostic: bool = False

    def packed(self, device: GpuDevice) -> bytes:
        """The struct, valid while `wanted` lives. The default keeps nothing, as padding must."""
        address = 0 if self.wanted is None else device.constant(self.wanted).pointer
        logit = threshold_logit(self.threshold)
        return SELECTION.pack(address, self.threshold, logit, self.iou_limit, self.agnostic)


SELECTION = struct.Struct("Q3fi")
# Gives the results of a batch, after the wait, from its rows and the task of each.
Collect = Callable[[RoiTable, Sequence[Any]], Output]


class SharedTask(Task):
    """A task whose launch can serve the rows of many models, and be replayed in a CUDA graph.

    Attributes:
        key: Equal for tasks of one class whose `queue` does the same.
        selection: What its kernels are told of each of its rows.
    """

    key: Hashable = None
    selection = Selection()

    @abstractmethod
    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        """Queue the kernels and downloads, which may depend on how many rows there are, but not on
        what is in them. The last may be padding, which is not collected."""

    def launch(self, batch: GpuBatch) -> Callable[[], Output]:
        stream, count = batch.stream, len(batch.rows)
        selections, staged = batch.result("selections", (count, SELECTION.size), np.uint8)
        staged[:] = np.frombuffer(self.selection.packed(stream.device), np.uint8)
        stream.upload(staged, selections, "parameters")
        collect = self.queue(batch, selections)
        return lambda: collect(batch.rows, [self] * count)


def task_class(settings: Settings) -> type[Task]:
    """The class for its `task`, or for its `head` if that is a `Task` of its own."""
    head = resolve_name(HEADS[settings.head]) if settings.head else None
    if isinstance(head, type) and issubclass(head, Task):
        return head
    found: type[Task] = resolve_name(TASKS[settings.task or "detect"])
    return found


def create_task(probe: ProbeOutputs) -> Task:
    return task_class(probe.settings).for_outputs(probe)(probe)


def class_names(settings: Settings, class_count: int) -> tuple[str, ...]:
    """The setting `names`, checked. Without it, COCO's if their number fits, or else numbers."""
    if settings.names:
        if len(settings.names) != class_count:
            reading = f"head {settings.head!r}" if settings.head else f"task {settings.task!r}"
            advice = "Correct names, head or task."
            if settings.head in _HEADS_WITH_BACKGROUND and class_count == len(settings.names) + 1:
                advice = (
                    "Add a name for the background to names: first if its labels begin at 1, as "
                    "torchvision's do, and otherwise last."
                )
            raise ModelError(
                f"it has {len(settings.names)} class names, but read with {reading} its output "
                f"has {class_count} classes. {advice}"
            )
        return settings.names
    if class_count == len(COCO_NAMES) and settings.head:
        log.warning(
            "%s names no classes; taking its 80 as COCO's. Set names otherwise.", settings.name
        )
        return COCO_NAMES
    if class_count == _COCO_IDS and settings.head in _HEADS_WITH_BACKGROUND:
        log.warning("%s names no classes; taking its 91 as COCO's. Set names.", settings.name)
        names = iter(COCO_NAMES)
        return tuple(str(n) if n in _UNUSED_COCO_IDS else next(names) for n in range(_COCO_IDS))
    log.warning("%s names no classes, so their numbers serve as labels. Set names.", settings.name)
    return tuple(map(str, range(class_count)))


def wanted_classes(names: Sequence[str], labels: Sequence[str] | None) -> NDArray[np.uint8]:
    """A 1 for each class that is among the labels, or for all if there are none."""
    for label in labels or ():
        if label not in names:
            raise SettingsError(unknown("label", label, names))
    return np.isin(names, labels or names).astype(np.uint8)


def require_floats(probe: ProbeOutputs, outputs: Sequence[Any]) -> None:
    types = {output.dtype for output in outputs}
    probe.require(types in ({np.dtype("f4")}, {np.dtype("f2")}), "float32 or float16 outputs")
