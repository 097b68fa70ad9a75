"""`StreamTracker`, the tracks of one source, and the compiled routine that updates them."""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...util.compiling import array_type, entry, inner, read_only, source_version
from ...util.options import not_default
from . import camera, kalman
from .association import FrameBoxes, associate
from .lifecycle import apply_matches, check_rate, give_ids, keep_live, skip_still
from .state import (
    NO_STILL_SECONDS,
    TRACK,
    TRACK_INFO,
    TRACKER,
    Element,
    Floats,
    Indices,
    is_same_view,
)

_DEFAULT_TIMEOUTS = 1.0, 10.0
# Up to so many boxes the routine keeps the GIL. They take microseconds, and getting the GIL back
# from a busy pipeline takes far longer.
_FEW_BOXES = 100
_SAVED_FIELDS = (
    *("next_id", "started", "seconds", "frame_width", "frame_height"),
    *("boxes", "surprises", "is_rate_too_low"),
)
_NO_EMBEDDINGS = np.empty((0, 0), np.float32)
# The fields of TRACK that checkpoints have under another name.
_STORED_AS = {"has_embedding": "has_look"}


class TrackOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `track`. See docs/reference/lua.md."""

    predict: bool = False
    start_confidence: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.35
    confirm_frames: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 2
    lost_seconds: Annotated[float, msgspec.Meta(ge=0, le=3600)] | None = None
    min_iou: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.3
    min_similarity: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.7

    @property
    def timeouts(self) -> tuple[float, float]:
        """The shortest and the longest time for which a lost track is kept."""
        fixed = self.lost_seconds
        return _DEFAULT_TIMEOUTS if fixed is None else (fixed, fixed)

    def shown(self) -> dict[str, Any]:
        """Stored fingerprints leave out a `lost_seconds` of 1, so this must too."""
        return {k: v for k, v in not_default(self).items() if (k, v) != ("lost_seconds", 1)}


class Predictions(NamedTuple):
    """Boxes predicted for the frames that the detector skipped. They are not clipped to the frame.

    `frame` indexes the frames of one call, ascending. Score and class are the last detection's.
    """

    frame: NDArray[np.int64]
    xyxy: NDArray[np.float32]
    score: NDArray[np.float32]
    class_id: NDArray[np.int32]
    track_id: NDArray[np.int64]


class StreamTracker:
    """The tracks of one stream, for one thread at a time.

    Making a process's first one compiles the routine, or loads it from Numba's cache.
    """

    def __init__(self, options: TrackOptions, first_id: int = 0) -> None:
        _compiled_update(False), _compiled_update(True)
        self._state = np.zeros(1, TRACKER)
        self._state["next_id"] = first_id
        for name in set(options.__struct_fields__) - {"lost_seconds"}:
            self._state[name] = getattr(options, name)
        self._state["min_timeout"], self._state["max_timeout"] = options.timeouts
        self._set_arrays(np.zeros(0, TRACK), _NO_EMBEDDINGS)
        self._frame_size: tuple[int, int] | None = None

    def _set_arrays(self, tracks: NDArray[Any], embeddings: Floats) -> None:
        """The tracks, and each one's running mean of embeddings. See Note [Many trackers]."""
        self._tracks, self._embeddings = tracks, embeddings
        arrays = self._state, tracks, embeddings
        self._addresses = *(array.ctypes.data for array in arrays), *embeddings.shape

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """A copied or unpickled tracker's arrays have new addresses."""
        vars(self).update(attributes)
        self._set_arrays(self._tracks, self._embeddings)

    def _reserve(self, more: int) -> None:
        """Make room for so many further tracks."""
        count = int(self._state["count"][0])
        if count + more > len(self._tracks):
            tracks = np.zeros(2 * count + more + more // 2, TRACK)
            embeddings = np.zeros((len(tracks), self._embeddings.shape[1]), np.float32)
            tracks[:count], embeddings[:count] = self._tracks[:count], self._embeddings[:count]
            self._set_arrays(tracks, embeddings)

    def update(
        self,
        seconds: NDArray[np.float64],
        detected: NDArray[np.bool_],
        offsets: NDArray[np.int64],
        xyxy: NDArray[np.float32],
        scores: NDArray[np.float32],
        class_id: NDArray[np.int32],
        embeddings: NDArray[np.float32] | None,
        still_seconds: NDArray[np.float64] | None = None,
    ) -> tuple[NDArray[np.int64], Predictions, NDArray[Any]]:
        """Track a batch of frames in one compiled call. Gives each row's id, or -1, and TRACK_INFO.

        Frame f has rows offsets[f]:offsets[f + 1]. Where `detected` is False the detector did not
        run, which is no miss. Embeddings have unit length, or are all zero for none.
        `still_seconds` has, for each frame, how long a motion gate held frames back before it.
        """
        frames, boxes = (seconds, detected, offsets), (xyxy, scores, class_id)
        return update_trackers(
            [self], [0, len(seconds)], *frames, *boxes, embeddings, still_seconds
        )

    def lose_all(self) -> None:
        """Mark all tracks as lost, as an empty frame would, so that they expire over a long gap."""
        self._tracks["active"] = False

    def end_all(self) -> None:
        self._state["count"], self._state["started"] = 0, False

    def see_frames_of(self, size: tuple[int, int]) -> None:
        """Tracks are scaled to another resolution, and start anew in a frame of another shape."""
        if size == (old := self._frame_size):
            return
        self._set_frame_size(size)
        if old and is_same_view(old, size):
            across, down = np.divide(size, old)
            tracks = self._tracks[: self._state["count"][0]]
            tracks["first_xyxy"] *= across, down, across, down
            for name in "x", "width", "x_speed", "whole_width":
                tracks[name] *= across
            for name in "y", "height", "y_speed", "whole_height":
                tracks[name] *= down
        elif old:
            self.end_all()

    def _set_frame_size(self, size: tuple[int, int]) -> None:
        self._frame_size = size
        self._state["frame_width"], self._state["frame_height"] = size
        self._state["knows_frame_size"] = True

    @property
    def is_rate_too_low(self) -> bool:
        """Whether objects have moved so far between frames that their ids are often wrong."""
        return bool(self._state["is_rate_too_low"][0])

    def live_ids(self) -> NDArray[np.int64]:
        """The ids that can still appear: those of active and lost tracks."""
        ids: NDArray[np.int64] = self._tracks["id"][: self._state["count"][0]]
        return ids[ids >= 0]

    def to_data(self) -> dict[str, Any]:
        """By field name, so that a checkpoint does not depend on how the arrays are laid out."""
        tracks = self._tracks[: self._state["count"][0]]
        return {
            **{name: self._state[name].item() for name in _SAVED_FIELDS},
            "tracks": {
                _STORED_AS.get(name, name): tracks[name].copy() for name in TRACK.names or ()
            },
            "looks": self._embeddings[: len(tracks)].copy(),
            "frame_size": self._frame_size,
        }

    def restore(self, data: dict[str, Any]) -> None:
        count = len(data["tracks"]["id"])
        self._set_arrays(
            np.zeros(count, TRACK), np.zeros((count, data["looks"].shape[1]), np.float32)
        )
        # For the fields that an earlier format lacks.
        self._tracks["timeout"], self._tracks["votes"][:, 0] = self._state["min_timeout"], 1
        self._tracks["classes"][:, 0] = data["tracks"]["class_id"]
        self._tracks["evidence"] = data["tracks"]["hits"]
        self._tracks["first_xyxy"] = np.nan
        self._tracks["first_seconds"] = data["tracks"]["seconds"] - self._state["max_timeout"]
        for name in TRACK.names or ():
            self._tracks[name] = data["tracks"].get(_STORED_AS.get(name, name), self._tracks[name])
        # That format's times are behind by the still times so far.
        self._tracks["seconds"] += data.get("uncounted_seconds", 0.0)
        self._embeddings[: len(data["looks"])] = data["looks"]
        self._state["count"] = count
        for name in data.keys() & _SAVED_FIELDS:
            self._state[name] = data[name]
        if size := data.get("frame_size"):
            self._set_frame_size((size[0], size[1]))


def update_trackers(
    trackers: Sequence[StreamTracker],
    starts: Sequence[int],
    seconds: NDArray[np.float64],
    detected: NDArray[np.bool_],
    offsets: NDArray[np.int64],
    xyxy: NDArray[np.float32],
    scores: NDArray[np.float32],
    class_id: NDArray[np.int32],
    embeddings: NDArray[np.float32] | None,
    still_seconds: NDArray[np.float64] | None = None,
) -> tuple[NDArray[np.int64], Predictions, NDArray[Any]]:
    """`StreamTracker.update` for many streams. Tracker t has the frames starts[t]:starts[t + 1].

    Note [Many trackers]: one compiled call serves all, since a call costs more than a frame's
    tracking. Numba's own lists are slower still, so it is given the addresses of their arrays.
    """
    frames, rows = len(seconds), len(scores)
    # Compiled code checks no bounds.
    if (
        (len(detected), len(offsets)) != (frames, frames + 1)
        or (len(starts), starts[0], starts[-1]) != (len(trackers) + 1, 0, frames)
        or (xyxy.shape, len(class_id)) != ((rows, 4), rows)
        or (embeddings is not None and len(embeddings) != rows)
        or (still_seconds is not None and len(still_seconds) != frames)
    ):
        raise ValueError(f"the arrays do not all describe {frames} frames and {rows} boxes")
    if embeddings is None or not embeddings.size:
        embeddings = _NO_EMBEDDINGS
    for tracker in trackers if embeddings.size else ():
        if embeddings.shape[1] != tracker._embeddings.shape[1]:
            # The first embeddings, or another model's.
            tracks = tracker._tracks
            tracks["has_embedding"] = False
            tracker._set_arrays(tracks, np.zeros((len(tracks), embeddings.shape[1]), np.float32))
    ids, infos = np.empty(rows, np.int64), np.zeros(rows, TRACK_INFO)
    arguments = (
        np.array(starts, np.int64),
        np.ascontiguousarray(seconds, np.float64),
        np.ascontiguousarray(detected, np.bool_),
        np.ascontiguousarray(offsets, np.int64),
        np.ascontiguousarray(xyxy, np.float32),
        np.ascontiguousarray(scores, np.float32),
        np.ascontiguousarray(class_id, np.int32),
        np.ascontiguousarray(embeddings, np.float32),
        NO_STILL_SECONDS if still_seconds is None else still_seconds,
        ids,
        infos,
    )
    update = _compiled_update(rows > _FEW_BOXES)
    while not (found := update(np.array([t._addresses for t in trackers], np.uintp), *arguments)):
        for tracker, (first, end) in zip(trackers, pairwise(starts), strict=True):
            tracker._reserve(int(offsets[end] - offsets[first]))
    return ids, Predictions._make(found), infos


def _pointer(address: int) -> Any:
    """Casts an address to a pointer, since it is compiled with `pointer` typed as one."""
    pointer = address
    return pointer


@inner
def _prediction_room(tracker: Element, detected: NDArray[np.bool_], offsets: Indices) -> int:
    """An upper bound on the number of boxes that will be predicted for these frames."""
    room, active = 0, tracker.count
    for frame in range(len(detected)):
        if detected[frame]:
            active = offsets[frame + 1] - offsets[frame]
        elif tracker.predict:
            room += active
    return room


@functools.cache
def _compiled_update(nogil: bool) -> Callable[..., Any]:
    """The routine behind `update_trackers`, which takes seconds to compile if not cached.

    It gives the predictions, or None, with nothing changed, if a tracker may lack room for tracks.
    """
    import numba

    version = source_version(*sorted(Path(__file__).parent.glob("*.py"))) * 2 + nogil
    array_at: Any = numba.carray  # type: ignore[attr-defined]
    numba.extending.register_jitable(locals={"pointer": numba.types.voidptr})(_pointer)

    def run(
        addresses: NDArray[np.uintp],
        starts: Indices,
        seconds: NDArray[np.float64],
        detected: NDArray[np.bool_],
        offsets: Indices,
        xyxy: Floats,
        scores: Floats,
        class_id: NDArray[np.int32],
        box_embeddings: Floats,
        still_seconds: NDArray[np.float64],
        ids: Indices,
        infos: NDArray[Any],
    ) -> tuple[Any, ...] | None:
        _ = version  # puts it in the closure
        for frame in range(len(seconds)):
            if not 0 <= offsets[frame] <= offsets[frame + 1] <= len(scores):
                raise ValueError("offsets must ascend and lie within the boxes")
        room, predicted = 0, 0
        for stream in range(len(addresses)):
            first, end = starts[stream], starts[stream + 1]
            if not first <= end <= len(seconds):
                raise ValueError("starts must ascend and lie within the frames")
            tracker = array_at(_pointer(addresses[stream, 0]), 1, TRACKER)[0]
            if tracker.count + offsets[end] - offsets[first] > addresses[stream, 3]:
                return None
            room += _prediction_room(tracker, detected[first:end], offsets[first:])
        for row in range(len(ids)):
            ids[row], infos[row].class_id = -1, class_id[row]
        out_frame, out_id = np.empty(room, np.int64), np.empty(room, np.int64)
        out_xyxy, out_score = np.empty((room, 4), np.float32), np.empty(room, np.float32)
        out_class = np.empty(room, np.int32)

        for stream in range(len(addresses)):
            own = addresses[stream]
            size, length = np.int64(own[3]), np.int64(own[4])
            tracker = array_at(_pointer(own[0]), 1, TRACKER)[0]
            tracks = array_at(_pointer(own[1]), size, TRACK)
            embeddings = array_at(_pointer(own[2]), (size, length), np.float32)
            for frame in range(starts[stream], starts[stream + 1]):
                now = seconds[frame]
                if len(still_seconds):
                    skip_still(tracker, tracks, still_seconds[frame])
                if detected[frame]:
                    rows = slice(offsets[frame], offsets[frame + 1])
                    found = FrameBoxes(
                        now, xyxy[rows], scores[rows], class_id[rows], box_embeddings[rows]
                    )
                    camera.follow_camera(tracker, tracks, found.xyxy, found.class_id, now)
                    track_of, gains = associate(tracker, tracks, embeddings, found)
                    check_rate(tracker, tracks, found, track_of)
                    apply_matches(tracker, tracks, embeddings, found, track_of, gains)
                    give_ids(tracker, tracks, embeddings, found, track_of, ids[rows], infos[rows])
                    keep_live(tracker, tracks, embeddings, now)
                for index in range(tracker.count if tracker.predict and not detected[frame] else 0):
                    track = tracks[index]
                    if track.active and track.id >= 0:
                        x, y, width, height = kalman.expected_box(track, now)
                        out_xyxy[predicted, 0] = x - width / 2
                        out_xyxy[predicted, 1] = y - height / 2
                        out_xyxy[predicted, 2] = x + width / 2
                        out_xyxy[predicted, 3] = y + height / 2
                        out_frame[predicted], out_id[predicted] = frame, track.id
                        out_score[predicted], out_class[predicted] = track.score, track.class_id
                        predicted += 1
        end = predicted
        return out_frame[:end], out_xyxy[:end], out_score[:end], out_class[:end], out_id[:end]

    streams = read_only(np.uintp, 2), read_only(np.int64, 1)
    frames = read_only(np.float64, 1), read_only(np.bool_, 1), read_only(np.int64, 1)
    matrix = read_only(np.float32, 2)
    boxes = matrix, read_only(np.float32, 1), read_only(np.int32, 1), matrix
    rest = read_only(np.float64, 1), array_type(np.int64, 1), array_type(TRACK_INFO, 1)
    return entry(run, (*streams, *frames, *boxes, *rest), nogil=nogil)
