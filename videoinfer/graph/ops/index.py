"""The verb `index`. Its step chooses views, and the `IndexSink` embeds and stores them."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Self
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from ...analytics.views import (
    CandidateView,
    Moment,
    Sightings,
    Subject,
    ViewChooser,
    box_quality,
    visibility,
)
from ...devices.base import Device
from ...frames import PictureFormat
from ...models import hub, settings
from ...models.crops import crop_rows
from ...models.loaded import LoadedModel
from ...models.preprocess import RoiTable, is_affine, join_rows, limit_reading
from ...models.tasks.vectors import EmbedTask
from ...sinks.index.best_views import Crop, IndexNode
from ...sinks.index.entry import IndexModel
from ...sinks.index.sink import IndexSink
from ...util.options import parse_options
from ..batch import FrameBatch, ObjectFilter, Request
from .base import ModelOp, ModelStep, Planner, Roi, Target, deciding_settings
from .output import SinkOp

_SCENE_SECONDS = 10.0
_DESCRIBED = WeakKeyDictionary[LoadedModel, IndexModel]()


class IndexOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `index`."""

    pad: Annotated[float, Meta(ge=0, le=10)] = 0.0
    interval_seconds: Annotated[float, Meta(ge=0.1, le=86_400)] | None = None
    pixelate: bool = True


@dataclass(frozen=True)
class Index(ModelOp[IndexOptions], SinkOp):
    """Gives each track, or the scene of each interval, an entry in the search index."""

    verb, sink = IndexSink.verb, IndexSink

    @classmethod
    def create(
        cls,
        input: int | None,
        origin: str,
        /,
        model: settings.ModelSpec | str | os.PathLike[str] = hub.DEFAULT_INDEX_MODEL,
        **options: Any,
    ) -> Self:
        parsed = parse_options(IndexOptions, options, f"{origin}: index")
        return cls(input, origin, parsed, settings.model(model))

    def plan(self, planner: Planner, target: Target) -> Target:
        model, options = planner.models[self.model], self.options
        if not isinstance(model.task, EmbedTask):
            raise self.error(
                f"index needs an embedding model, but the task of {model.name} is "
                f"{model.settings.task}"
            )
        self._check_fit(target)
        fingerprint = model.description.fingerprint
        identity = planner.identity, fingerprint, options.interval_seconds
        chooser = planner.state("indexed subjects", identity, ViewChooser)
        scene = None
        if isinstance(target, ObjectFilter):
            assert target.tracker is not None
            planner.listed_trackers.add(target.tracker)
            # Last, so that what a later rule drops from the records gets no entry.
            planner.add_step(ChooseTrackViews(model, chooser, target), after=sys.maxsize)
        else:
            seconds = options.interval_seconds or _SCENE_SECONDS
            planner.add_step(ChooseScenes(model, chooser, self.roi(target), seconds))
            scene = target.box, seconds
        # Once for each model, since finding its name reads files.
        described = _DESCRIBED[model] = _DESCRIBED.get(model) or IndexModel(
            fingerprint=fingerprint,
            name=model.name,
            length=model.task.length,
            file=hub.pinned_name(self.model.file),
            settings=deciding_settings(self.model.settings),
        )
        embed = partial(_embed, model, planner.submit[model.device.name])
        node = IndexNode(chooser, described, embed, scene, options.pad, options.pixelate)
        planner.outputs.setdefault(IndexSink, []).append(node)
        return target

    def _check_fit(self, target: Target) -> None:
        if isinstance(target, Roi):
            if self.options.pad:
                raise self.error("pad widens the crops of objects, and this runs on the frame")
        elif target.tracker is None:
            raise self.error("index gives each track an entry; call track first")
        elif self.options.interval_seconds:
            raise self.error("interval_seconds is for scenes: call index on the stream")

    def check(self, planner: Planner) -> None:
        if scenes := planner.steps_of(ChooseScenes).get(planner.node):
            planner.selector.add_if_unused(scenes.roi.gate)


@dataclass(eq=False)
class ChooseViews(ModelStep):
    """Leaves the `Sightings` of a batch in it, for the sink."""

    model: LoadedModel
    chooser: ViewChooser

    def input_size(self, format: PictureFormat) -> tuple[int, int]:
        return self.model.description.sizes.fitting(1, 1)

    def _leave(
        self, batch: FrameBatch, candidates: list[CandidateView], ended: list[Subject]
    ) -> None:
        current = self.chooser.changed(candidates) if batch.is_live else []
        if candidates or current or ended:
            batch.sightings = batch.sightings or {}
            batch.sightings[self.chooser] = Sightings(candidates, current, ended)


def _moment(batch: FrameBatch, place: int) -> Moment:
    walls = batch.decoded_wall_times
    wall_time = walls[batch.places[place]] if walls else None
    return Moment(batch.numbers[place], batch.times[place], wall_time)


@dataclass(eq=False)
class ChooseTrackViews(ChooseViews):
    """See Note [Choosing views]."""

    target: ObjectFilter

    def __call__(self, batch: FrameBatch) -> None:
        found, rows = batch.detections[self.target.node], self.target.rows(batch)
        objects, size = found.objects, (batch.format.width, batch.format.height)
        assert objects.tracker_id is not None and self.target.tracker is not None
        rows = rows[objects.tracker_id[rows] >= 0]
        if objects.predicted is not None:
            rows = rows[~objects.predicted[rows]]
        ids, labels = objects.tracker_id[rows].tolist(), objects.labels[rows].tolist()
        candidates = []
        for place, (start, end) in enumerate(pairwise([0, *batch.ends(found.frames[rows])])):
            now = _moment(batch, place)
            for offset, subject in self.chooser.see(ids[start:end], labels[start:end], now):
                row = rows[start + offset]
                box = tuple(objects.xyxy[row].tolist())
                quality = box_quality(box, float(objects.confidence[row]), size)
                if not subject.wants(quality, now.seconds):
                    continue
                in_frame = (found.frames == place).nonzero()[0]
                quality *= visibility(objects.xyxy[in_frame], in_frame.tolist().index(row))
                if subject.wants(quality, now.seconds):
                    subject.choose(quality, now.seconds)
                    candidates.append(CandidateView(subject.key, place, box, quality))
        live = batch.live_tracks[self.target.tracker].tolist()
        self._leave(batch, candidates, self.chooser.end_all_but(live))


@dataclass(eq=False)
class ChooseScenes(ChooseViews):
    """The view of an interval is its first frame."""

    roi: Roi
    interval_seconds: float

    def __call__(self, batch: FrameBatch) -> None:
        candidates, ended, gate = [], [], self.roi.gate
        for place, seconds in enumerate(batch.times):
            key = int(seconds / self.interval_seconds + 1e-6)
            ended += self.chooser.end_all_but([key])
            if gate is None or batch.moving[gate][place]:
                for _, subject in self.chooser.see([key], ["scene"], _moment(batch, place)):
                    if not subject.best:
                        subject.choose(1.0, seconds)
                        box = tuple(self.roi.regions(batch.format)[0].tolist())
                        candidates.append(CandidateView(subject.key, place, box, 1.0))
        self._leave(batch, candidates, ended)


class _Vectors(Future[NDArray[np.float32]]):
    """The `Receiver` of one request for embeddings."""

    request: Request | None = None

    def collect(self) -> None:
        pass

    def resume(self) -> None:
        if (request := self.request) and request.is_done:
            vectors = [own["embedding"] for part in request.parts for own in part]
            self._settle(self.set_result, np.array(vectors))

    def fail(self, error: BaseException, /) -> None:
        self._settle(self.set_exception, error)

    def _settle(self, setter: Callable[[Any], None], value: object) -> None:
        self.request = None
        # Its rows may end on several threads at the same time.
        with suppress(InvalidStateError):
            setter(value)


def _embed(
    model: LoadedModel, submit: Callable[[Request], None], crops: Sequence[Crop], device: Device
) -> Future[NDArray[np.float32]]:
    size, vectors = model.description.sizes.fitting(1, 1), _Vectors()
    rows = join_rows([_row(own.format, box, size, model.settings) for own, box in crops])
    pictures = [picture for picture, _ in crops]
    if model.device is not device:
        distinct = {id(picture): picture for picture in pictures}
        moved = {key: model.device.adopt(device.fetch(own)) for key, own in distinct.items()}
        pictures = [moved[id(picture)] for picture in pictures]
    request = vectors.request = Request(model, size, rows, pictures, 0, vectors, is_background=True)
    submit(request)
    return vectors


def _row(
    format: PictureFormat, box: NDArray[Any], size: tuple[int, int], given: settings.Settings
) -> RoiTable:
    row = crop_rows(format, box, size, given)
    if is_affine(given):
        # It would take in the surroundings, where nothing has been pixelated.
        limit_reading(row, format, box)
    return row
