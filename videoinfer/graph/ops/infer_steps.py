"""The steps of `infer`. There are two, so that parallel branches wait for their models together.

The first submits the frames or crops that are due, as early as its input allows. The second, in
the order of the script, gathers the model's output into the batch once it is all there.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Annotated, Any, Literal, cast
from weakref import ref

import msgspec
import numpy as np
from msgspec import Meta

from ...errors import describe_failure
from ...frames import PictureFormat
from ...models.crops import crop_rows
from ...models.loaded import LoadedModel
from ...models.preprocess import RoiTable, frame_roi, letterbox
from ...models.settings import MAX_OBJECTS_PER_FRAME
from ...models.tasks.base import BatchObjects
from ...models.tasks.detect import DEFAULT_MAX_OBJECTS, nms_iou
from ...models.tasks.text import TextTask
from ...results import Objects, join_objects, no_objects
from ...util.oriented import upright
from ..batch import Detections, Flags, FrameBatch, Indices, ObjectFilter, Request, Submission
from ..text_lines import TextLines
from ..track_cache import TrackAttributeCaches, forget_dead_tracks
from .base import ModelStep, Roi, Step, Target
from .tiles import merge_tiles

# Their answers hold no positions, which could not be turned back, so their crops can be turned.
_TURNED_TASKS = "classify", "embed", "raw"


class InferOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `infer`."""

    name: Annotated[str, Meta(min_length=1)] | None = None
    every: Annotated[int, Meta(ge=1, le=10**9)] = 1
    keep: Literal["latest", "best", "vote"] = "latest"
    pad: Annotated[float, Meta(ge=0, le=10)] = 0.0
    max_crops: Annotated[int, Meta(ge=1, le=10_000)] = 300
    write: bool = True


@dataclass(eq=False)
class Submit(ModelStep):
    """The first step of `infer`."""

    needs_pictures = True

    node: int
    model: LoadedModel
    options: InferOptions
    submit: Callable[[Request], None]

    def _submit(
        self, batch: FrameBatch, frames: Indices, rows: RoiTable, size: tuple[int, int], depth: int
    ) -> Request:
        pictures = batch.pictures(frames.tolist(), self.model.device)
        request = Request(self.model, size, rows, pictures, depth, batch.receiver, batch.is_live)
        self.submit(request)
        return request


def _input_size(
    model: LoadedModel, format: PictureFormat, roi: Roi, default_size: bool
) -> tuple[int, int]:
    """It follows the source, never its batch-mates."""
    sizes, [region, *_] = model.description.sizes, roi.regions(format)
    return sizes.default if default_size else sizes.fitting(*(region[2:] - region[:2]))


@lru_cache(256)
def _letterbox(
    weak_model: ref[LoadedModel], format: PictureFormat, roi: Roi, default_size: bool
) -> tuple[tuple[int, int], RoiTable]:
    """The input size and a frame's rows. Cached, since each single image has a plan of its own."""
    model = cast(LoadedModel, weak_model())
    size = _input_size(model, format, roi, default_size)
    return size, letterbox(format, roi.regions(format), size, model.settings)


@dataclass(eq=False)
class SubmitFrames(Submit):
    """Submits whole frames, regions or tiles."""

    is_stateless = True

    roi: Roi
    default_size: bool
    _placed: tuple[PictureFormat, tuple[int, int], RoiTable] | None = None
    _lines: TextLines | None = None
    # A camera's batches are nearly all alike, so the last one's arrays serve again.
    _last: tuple[list[bool], Indices, Flags, RoiTable] | None = None

    @property
    def can_mux(self) -> bool:
        # Copying frames to another device would hold up the muxer.
        return not self.model.settings.device

    def input_size(self, format: PictureFormat) -> tuple[int, int]:
        return _input_size(self.model, format, self.roi, self.default_size)

    def __call__(self, batch: FrameBatch) -> None:
        if self._placed is None or self._placed[0] is not batch.format:
            if isinstance(task := self.model.task, TextTask):
                size = self.input_size(batch.format)
                self._lines = TextLines(task, batch.format, size, self.roi.regions(batch.format))
                table = self._lines.rows
            else:
                size, table = _letterbox(ref(self.model), batch.format, self.roi, self.default_size)
            self._placed, self._last = (batch.format, size, table), None
        _, size, template = self._placed
        due = [number % self.options.every == 0 for number in batch.numbers]
        if self.roi.gate is not None:
            due = [a and b for a, b in zip(due, batch.moving[self.roi.gate], strict=True)]
        if self._last is None or self._last[0] != due:
            ran = np.array(due)
            rows = np.frombuffer(template.tobytes() * sum(due), template.dtype)
            self._last = due, ran.nonzero()[0].repeat(len(template)), ran, rows
        _, frames, ran, rows = self._last
        request = self._submit(batch, frames, rows, size, 0) if len(rows) else None
        sent = batch.submissions[self.node] = Submission(request, frames, ran)
        if self._lines:
            sent.frames, sent.lines = ran.nonzero()[0], self._lines


@dataclass(eq=False)
class SubmitCrops(Submit):
    """Submits the crops of objects.

    Attributes:
        last_sent: For each track, the frame on which it was last sent to the model.
        in_step: Count `every` by frames even for tracks, since a tracker of what this model finds
            takes an object that is absent from a frame for lost.
    """

    target: ObjectFilter
    last_sent: dict[int, int]
    in_step: bool = False

    @property
    def by_track(self) -> bool:
        """Whether each track has its turn on frames of its own."""
        return self.target.tracker is not None and self.options.every > 1 and not self.in_step

    def input_size(self, format: PictureFormat) -> tuple[int, int]:
        """One size for all, since crops of every shape would never fill a batch."""
        return self.model.description.sizes.fitting(1, 1)

    def __call__(self, batch: FrameBatch) -> None:
        found, options = batch.detections[self.target.node], self.options
        rows = seen = self.target.rows(batch)
        ran = np.ones(len(batch), bool) if self.target.predicts else found.ran
        by_track = self.by_track
        if options.every > 1 and not by_track:
            ran = ran & np.array([number % options.every == 0 for number in batch.numbers])
            rows = rows[ran[found.frames[rows]]]
        if len(rows) > options.max_crops:
            rows = rows[np.lexsort((-found.objects.confidence[rows], found.frames[rows]))]
        if by_track or len(rows) > options.max_crops:
            rows = self._due(batch, found, rows, by_track)

        sent = Submission(None, found.frames[rows], ran, rows, seen)
        if len(rows):
            self._submit_crops(batch, sent, found.objects)
        batch.submissions[self.node] = sent

    def _submit_crops(self, batch: FrameBatch, sent: Submission, objects: Objects) -> None:
        model, format, pad, frames = self.model, batch.format, self.options.pad, sent.frames
        size, xyxy = self.input_size(format), objects.xyxy[sent.objects]
        obb = None if objects.obb is None else objects.obb[sent.objects]
        if isinstance(model.task, TextTask):
            sent.lines = lines = TextLines(model.task, format, size, xyxy, obb, pad)
            table, frames = lines.rows, frames[lines.owners]
        else:
            turns = model.settings.task in _TURNED_TASKS and not model.task.finds_objects
            along = upright(obb) if obb is not None and turns else None
            table = crop_rows(format, xyxy, size, model.settings, pad, along)
        sent.request = self._submit(batch, frames, table, size, self.target.depth)

    def _due(self, batch: FrameBatch, found: Detections, rows: Indices, by_track: bool) -> Indices:
        """Those whose turn it is, up to the limit for a frame. The others' turn is not used up."""
        every, limit, last_sent = self.options.every, self.options.max_crops, self.last_sent
        ids = found.objects.tracker_id
        tracks = rows.tolist() if ids is None else ids[rows].tolist()
        due, taken = [], Counter[int]()
        frames = found.frames[rows].tolist()
        for row, frame, track in zip(rows.tolist(), frames, tracks, strict=True):
            number = batch.numbers[frame]
            if by_track and (track < 0 or number - last_sent.get(track, -every) < every):
                continue
            if taken[frame] == limit:
                batch.crops_skipped += 1
                continue
            taken[frame] += 1
            due.append((frame, row))
            if by_track:
                last_sent[track] = number
        if by_track and self.target.tracker is not None:
            forget_dead_tracks(last_sent, batch.live_tracks[self.target.tracker])
        return np.array([row for _, row in sorted(due)], np.int64)


@dataclass(eq=False)
class ResubmitUpsideDown(Step):
    """Has doubtful lines of text read again: an oriented box does not tell which way is up."""

    needs_pictures = True

    first: Submit

    def __call__(self, batch: FrameBatch) -> bool:
        sent = batch.submissions[self.first.node]
        if (request := sent.request) and (lines := sent.lines):
            if not request.is_done:
                return True
            if lines.turn_over([reading for part in request.parts for reading in part]):
                rows = sent.frames[lines.owners], lines.rows
                sent.request = self.first._submit(batch, *rows, request.size, request.depth)
        return False


@dataclass(eq=False)
class SubmitFramesOfObjects(Submit):
    """Submits each whole frame that has objects: depths from separate crops do not compare."""

    target: ObjectFilter

    def input_size(self, format: PictureFormat) -> tuple[int, int]:
        return self.model.description.sizes.fitting(format.width, format.height)

    def __call__(self, batch: FrameBatch) -> None:
        found, seen = batch.detections[self.target.node], self.target.rows(batch)
        ran = np.array([number % self.options.every == 0 for number in batch.numbers])
        rows = seen[ran[found.frames[seen]]]
        frames, request = np.unique(found.frames[rows]), None
        if len(frames):
            size = self.input_size(batch.format)
            table = frame_roi(batch.format, size, self.model.settings).repeat(len(frames))
            request = self._submit(batch, frames, table, size, self.target.depth)
        batch.submissions[self.node] = Submission(request, frames, ran, rows, seen)


@dataclass(eq=False)
class Gather(Step):
    """The second step of `infer`."""

    node: int
    model: LoadedModel
    options: InferOptions
    target: Target

    @property
    def can_mux(self) -> bool:
        return isinstance(self.target, Roi)

    def __call__(self, batch: FrameBatch) -> bool:
        outputs = []
        if request := batch.submissions[self.node].request:
            if not request.is_done:
                return True
            outputs = request.parts
            fixed, seconds = batch.fixed_seconds, request.gather_seconds + request.run_seconds
            fixed[request.depth] = max(seconds, fixed.get(request.depth, 0))
        self._gather(batch, batch.submissions.pop(self.node), outputs)
        return False

    @abstractmethod
    def _gather(self, batch: FrameBatch, sent: Submission, outputs: list[Any]) -> None: ...


def _fail_frames(batch: FrameBatch, frames: Indices, predictions: list[Any]) -> None:
    """A user's head that raises fails the frame that it was reading, and predicts None."""
    for index, prediction in enumerate(predictions):
        if isinstance(prediction, Exception):
            batch.fail(int(frames[index]), describe_failure(prediction))
            predictions[index] = None


class GatherObjects(Gather):
    """Gathers a detector's output as the node's `Detections`."""

    def _gather(self, batch: FrameBatch, sent: Submission, outputs: list[BatchObjects]) -> None:
        if len(outputs) == 1 and not outputs[0].failures:
            objects, counts = outputs[0].objects, outputs[0].counts
        elif outputs:
            objects = join_objects([part.objects for part in outputs])
            counts = np.concatenate([part.counts for part in outputs])
            _fail_frames(batch, sent.frames, [item for f in outputs for item in f.failures])
        else:
            objects = no_objects()
            counts, settings = np.zeros(0, np.int64), self.model.settings
            if settings.task == "pose" and settings.keypoint_shape:
                objects.keypoints = np.zeros((0, settings.keypoint_shape[0], 3), np.float32)
            objects.masks = np.empty(0, object) if settings.task == "segment" else None
            objects.obb = np.zeros((0, 5), np.float32) if settings.task == "obb" else None
        found = Detections(objects, sent.frames.repeat(counts), sent.ran)
        if len(objects) >= (max_objects := self.model.settings.max_objects or DEFAULT_MAX_OBJECTS):
            batch.at_max_objects += sent.frames[counts >= max_objects].tolist()
            if len(objects) > MAX_OBJECTS_PER_FRAME:
                counts = self._refuse_crowded_frames(batch, found, sent.frames, counts)
        if isinstance(self.target, ObjectFilter):
            assert sent.objects is not None
            found.parents = self.target.node, sent.objects.repeat(counts)
        elif self.target.tiles and sent.request:
            regions, limit = sent.request.rows["region"], nms_iou(self.model.settings)
            agnostic = bool(self.model.settings.agnostic_nms)
            found.objects, found.frames = merge_tiles(
                found.objects, counts, regions, sent.frames, limit, agnostic=agnostic
            )
        batch.detections[self.node] = found

    def _refuse_crowded_frames(
        self, batch: FrameBatch, found: Detections, frames: Indices, counts: Indices
    ) -> Indices:
        """Tiles and crops multiply a model's own limit. Gives the counts that are left."""
        totals = np.bincount(found.frames, minlength=len(batch))
        crowded = totals > MAX_OBJECTS_PER_FRAME
        for frame in np.flatnonzero(crowded).tolist():
            batch.fail(
                frame,
                f"{self.model.name} found {totals[frame]:,} objects, and a frame may have "
                f"{MAX_OBJECTS_PER_FRAME:,} from one node. Raise confidence, or lower max_objects.",
            )
        kept = ~crowded[found.frames]
        found.objects, found.frames = found.objects[kept], found.frames[kept]
        return np.where(crowded[frames], 0, counts)


@dataclass(eq=False)
class GatherPredictions(Gather):
    """Gathers a model's predictions as an attribute of frames or objects."""

    name: str
    caches: TrackAttributeCaches

    @property
    def attribute(self) -> tuple[int | None, str]:
        """The node whose objects get it, or None for the frame, and its name."""
        return self.target.node if isinstance(self.target, ObjectFilter) else None, self.name

    @property
    def frame_field(self) -> str:
        return "segmentation" if self.model.settings.task == "semantic" else "attributes"

    def _gather(self, batch: FrameBatch, sent: Submission, outputs: list[list[Any]]) -> None:
        predictions = [item for part in outputs for item in part]
        if sent.lines:
            predictions = sent.lines.answers(predictions)
        _fail_frames(batch, sent.frames, predictions)
        if isinstance(self.target, Roi):
            for frame, prediction in zip(sent.frames.tolist(), predictions, strict=True):
                if prediction is not None:
                    batch.field(frame, self.frame_field)[self.name] = prediction
            return
        assert sent.objects is not None and sent.seen is not None
        found, rows = batch.detections[self.target.node], sent.objects.tolist()
        ids, keep, caches = found.objects.tracker_id, self.options.keep, self.caches
        if self.target.tracker is not None and ids is not None:
            fresh = dict(zip(rows, predictions, strict=True))
            rows, predictions = sent.seen.tolist(), []
            for row, track in zip(rows, ids[sent.seen].tolist(), strict=True):
                if track < 0:
                    predictions.append(fresh.get(row))
                    continue
                cache = caches[track]
                if row in fresh:
                    try:
                        cache.add(fresh[row], keep)
                    except (TypeError, ValueError) as error:
                        problem = f"{self.name}: keep = {keep!r} cannot use this answer: {error}"
                        batch.fail(int(found.frames[row]), problem)
                predictions.append(cache.prediction)
            forget_dead_tracks(caches, batch.live_tracks[self.target.tracker])
        found.set_attribute(self.name, rows, predictions)


class GatherDepths(GatherPredictions):
    """Gives each object its depth, from the map of its frame."""

    def _gather(self, batch: FrameBatch, sent: Submission, outputs: list[list[Any]]) -> None:
        from ...models.tasks.depth import depths_of

        assert isinstance(self.target, ObjectFilter) and sent.objects is not None
        found, answers = batch.detections[self.target.node], chain(*outputs)
        frames = found.frames[sent.objects]
        depths = [
            depths_of(found.objects[sent.objects[frames == frame]], answer)
            for frame, answer in zip(sent.frames, answers, strict=True)
        ]
        super()._gather(batch, replace(sent, frames=frames), depths)


class GatherKeypoints(Gather):
    """Gives objects the keypoints that a top-down model has found in their crops."""

    @property
    def owner(self) -> int:
        assert isinstance(self.target, ObjectFilter)
        return self.target.node

    def _gather(self, batch: FrameBatch, sent: Submission, outputs: list[BatchObjects]) -> None:
        assert sent.objects is not None and self.model.settings.keypoint_shape
        objects, count = batch.detections[self.owner].objects, self.model.settings.keypoint_shape[0]
        earlier = objects.keypoints
        most = count if earlier is None else max(count, earlier.shape[1])
        keypoints = objects.keypoints = np.full((len(objects), most, 3), np.nan, np.float32)
        if earlier is not None:
            keypoints[:, : earlier.shape[1]] = earlier
        if outputs:
            rows = sent.objects[np.concatenate([part.counts for part in outputs]) > 0]
            keypoints[rows, count:] = np.nan
            keypoints[rows, :count] = join_objects([part.objects for part in outputs]).keypoints


@dataclass(eq=False)
class DiscardKeypoints(Step):
    """For `write = false`: after all other steps, takes the keypoints of a node's objects away."""

    node: int

    def __call__(self, batch: FrameBatch) -> None:
        batch.detections[self.node].objects.keypoints = None


@dataclass(eq=False)
class DiscardPredictions(Step):
    """For `write = false`: after all other steps, takes a node's predictions out of the results."""

    gather: GatherPredictions

    def __call__(self, batch: FrameBatch) -> None:
        node, name = self.gather.attribute
        if node is not None:
            batch.detections[node].objects.attributes.pop(name, None)
            return
        kind = self.gather.frame_field
        for extra in batch.extras.values():
            if extra.get(kind, {}).pop(name, None) is not None and not extra[kind]:
                del extra[kind]
