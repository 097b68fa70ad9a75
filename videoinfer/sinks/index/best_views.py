"""Cuts candidate views out of their frames, and keeps the best few of each subject."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...analytics.views import THUMBNAIL_SIDE, Box, CandidateView, ViewChooser, as_jpeg, sharpness
from ...devices.base import Device
from ...frames import Picture, rgb_picture
from ...models.preprocess import whole_frame, whole_pixels
from ...models.tasks.vectors import normalized
from ...overlay.regions import pixelate
from ...util.boxes import shared_areas
from ..base import ResultBatch, SinkContext, SinkFrame
from .entry import IndexModel

_MAX_VIEWS = 3
# A view that is barely better than a kept one is not worth a run of the model.
_MIN_GAIN = 1.1

# A picture, and the `[1, 4]` region of it that is a view.
Crop = tuple[Picture, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class IndexNode:
    """What the sink needs of an `index` node. It stands in place of the node's options.

    Attributes:
        embed: Queues crops on that device for the model. The future gets `[n, length]` vectors.
        scene: The part of the frame and the interval's seconds. None for tracks.
    """

    chooser: ViewChooser
    model: IndexModel
    embed: Callable[[Sequence[Crop], Device], Future[NDArray[np.float32]]]
    scene: tuple[tuple[float, ...], float] | None
    pad: float
    pixelate: bool

    def covered_labels(self, batch: ResultBatch) -> Sequence[str]:
        return batch.pixelated if self.pixelate else ()


class KeptView(msgspec.Struct):
    """One of a subject's best crops. The fields are stored in checkpoints.

    Attributes:
        vector: In fp16. Empty until the model has answered.
        jpeg: Its thumbnail, if it has been the best.
    """

    quality: float
    frame: int
    time: float
    box: Box
    file: str | None
    vector: bytes = b""
    jpeg: bytes = b""


# By the key of an open subject, best first.
BestViews = dict[int, list[KeptView]]


def keep_best(
    best: BestViews,
    candidates: Sequence[CandidateView],
    batch: ResultBatch,
    node: IndexNode,
    context: SinkContext,
) -> tuple[list[KeptView], list[Crop]]:
    """Add the candidates that are good enough. Gives those, and their crops for the model."""
    frames, labels = {frame.index: frame for frame in batch.pictures}, node.covered_labels(batch)
    crops = [_cut(frames[own.place], own.box, node.pad, labels, context) for own in candidates]
    thumbnails = context.converter.thumbnails(crops, THUMBNAIL_SIDE)
    added, their_crops = [], []
    for (key, place, box, quality), crop, thumbnail in zip(
        candidates, crops, thumbnails, strict=True
    ):
        kept = best.setdefault(key, [])
        quality *= sharpness(thumbnail)
        if len(kept) < _MAX_VIEWS or quality > _MIN_GAIN * kept[-1].quality:
            file = batch.extras.get(place, {}).get("file")
            view = KeptView(quality, batch.frames[place], batch.times[place], box, file)
            if not kept or quality > kept[0].quality:
                view.jpeg = as_jpeg(thumbnail)
            best[key] = sorted([*kept, view], key=attrgetter("quality"), reverse=True)[:_MAX_VIEWS]
            added.append(view)
            their_crops.append(crop)
    return added, their_crops


def _cut(
    frame: SinkFrame, box: Box, pad: float, labels: Sequence[str], context: SinkContext
) -> Crop:
    """What is pixelated is covered for the model too, or words could tell what it hides."""
    picture, format = frame.picture, frame.picture.format
    region = whole_pixels(np.array([box]), format, pad)
    window = region[0] / ([format.width, format.height] * 2)
    covered = frame.regions.boxes(labels) if labels else []
    if not (covered and shared_areas(window, np.array(covered)).any()):
        return picture, region
    rgb = context.converter.rgb(picture, "results", region)
    pixelate(rgb, covered, tuple(window))
    picture = context.device.adopt(rgb_picture(rgb))
    return picture, whole_frame(picture.format)


def mean_vector(views: Sequence[KeptView]) -> NDArray[np.float32]:
    """Squared weights leave little say to a poor view beside a good one."""
    weights = np.array([max(view.quality, 1e-3) ** 2 for view in views], np.float32)
    vectors = np.array([np.frombuffer(view.vector, "<f2") for view in views], np.float32)
    return normalized(np.einsum("v,vn->n", weights, vectors))
