"""Gives boxes ids that last from frame to frame."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import SettingsError
from ..util.options import parse_options
from .track_options import TrackOptions
from .track_state import NO_RESTS, STREAM, TRACK, TRACK_INFO, is_same_view
from .track_steps import compiled_run


class Predictions(NamedTuple):
    """Boxes guessed on the frames that the detector skipped. They are not clipped to the frame.

    `frame` indexes the frames of one call, ascending. Score and class are the last detection's.
    """

    frame: NDArray[np.int64]
    xyxy: NDArray[np.float32]
    score: NDArray[np.float32]
    class_id: NDArray[np.int32]
    track_id: NDArray[np.int64]


# So few take microseconds, and getting the GIL back from a busy pipeline takes far longer.
_FEW_BOXES = 100
_SAVED_FIELDS = (
    *("next_id", "started", "seconds", "frame_width", "frame_height"),
    *("boxes", "surprises", "is_rate_too_low"),
)
_NO_EMBEDDINGS = np.empty((0, 0), np.float32)


class StreamTracker:
    """The tracks of one stream, for one thread at a time.

    Making a process's first one compiles the routine, or loads it from Numba's cache.
    """

    def __init__(self, options: TrackOptions, first_id: int = 0) -> None:
        compiled_run(False), compiled_run(True)
        self._stream = np.zeros(1, STREAM)
        self._stream["next_id"] = first_id
        for name in set(options.__struct_fields__) - {"lost_seconds"}:
            self._stream[name] = getattr(options, name)
        self._stream["min_timeout"], self._stream["max_timeout"] = options.timeouts
        self._tracks = np.zeros(0, TRACK)
        # Each track's running mean of embeddings.
        self._looks = np.zeros((0, 0), np.float32)
        self._frame_size: tuple[int, int] | None = None

    def update(
        self,
        seconds: NDArray[np.float64],
        detected: NDArray[np.bool_],
        offsets: NDArray[np.int64],
        xyxy: NDArray[np.float32],
        scores: NDArray[np.float32],
        class_id: NDArray[np.int32],
        embeddings: NDArray[np.float32] | None,
        rests: NDArray[np.float64] | None = None,
    ) -> tuple[NDArray[np.int64], Predictions, NDArray[Any]]:
        """Track a run of frames in one compiled call. Gives each row's id, or -1, and TRACK_INFO.

        Frame f has rows offsets[f]:offsets[f + 1]. Where `detected` is False the detector did not
        run, which is no miss. Embeddings have unit length, or are all zero for none.
        `rests` has the still seconds before each frame, behind a motion gate.
        """
        frames, rows = len(seconds), len(scores)
        # Compiled code checks no bounds.
        if (
            (len(detected), len(offsets)) != (frames, frames + 1)
            or (xyxy.shape, len(class_id)) != ((rows, 4), rows)
            or (embeddings is not None and len(embeddings) != rows)
            or (rests is not None and len(rests) != frames)
        ):
            raise ValueError(f"the arrays do not all describe {frames} frames and {rows} boxes")
        if embeddings is None or not embeddings.size:
            embeddings = _NO_EMBEDDINGS
        elif embeddings.shape[1] != self._looks.shape[1]:
            # The first embeddings, or another model's.
            self._looks = np.zeros((len(self._tracks), embeddings.shape[1]), np.float32)
            self._tracks["has_look"] = False
        infos = np.zeros(rows, TRACK_INFO)
        self._tracks, self._looks, ids, count, guessed = compiled_run(rows > _FEW_BOXES)(
            self._stream,
            self._tracks,
            self._looks,
            np.ascontiguousarray(seconds, np.float64),
            np.ascontiguousarray(detected, np.bool_),
            np.ascontiguousarray(offsets, np.int64),
            np.ascontiguousarray(xyxy, np.float32),
            np.ascontiguousarray(scores, np.float32),
            np.ascontiguousarray(class_id, np.int32),
            np.ascontiguousarray(embeddings, np.float32),
            NO_RESTS if rests is None else rests,
            infos,
        )
        if count < len(guessed[0]):
            guessed = [array[:count] for array in guessed]
        return ids, Predictions._make(guessed), infos

    def lose_all(self) -> None:
        """As a frame without boxes would, so that tracks expire over a long gap."""
        self._tracks["active"] = False

    def end_all(self) -> None:
        self._stream["count"], self._stream["started"] = 0, False

    def see_frames_of(self, size: tuple[int, int]) -> None:
        """Tracks are scaled to another resolution, and start anew in a frame of another shape."""
        if size == (old := self._frame_size):
            return
        self._set_frame_size(size)
        if old and is_same_view(old, size):
            across, down = np.divide(size, old)
            tracks = self._tracks[: self._stream["count"][0]]
            tracks["first_xyxy"] *= across, down, across, down
            for name in "x", "width", "x_speed", "whole_width":
                tracks[name] *= across
            for name in "y", "height", "y_speed", "whole_height":
                tracks[name] *= down
        elif old:
            self.end_all()

    def _set_frame_size(self, size: tuple[int, int]) -> None:
        self._frame_size = size
        self._stream["frame_width"], self._stream["frame_height"] = size
        self._stream["knows_frame_size"] = True

    @property
    def is_rate_too_low(self) -> bool:
        """Whether objects have moved so far between frames that their ids are often guesses."""
        return bool(self._stream["is_rate_too_low"][0])

    def live_ids(self) -> NDArray[np.int64]:
        """The ids that can still appear: those of active and lost tracks."""
        ids: NDArray[np.int64] = self._tracks["id"][: self._stream["count"][0]]
        return ids[ids >= 0]

    def to_data(self) -> dict[str, Any]:
        """By field name, so that a checkpoint does not depend on how the records are laid out."""
        count = int(self._stream["count"][0])
        return {
            **{name: self._stream[name].item() for name in _SAVED_FIELDS},
            "tracks": {name: self._tracks[name][:count].copy() for name in TRACK.names or ()},
            "looks": self._looks[:count].copy(),
            "frame_size": self._frame_size,
        }

    def restore(self, data: dict[str, Any]) -> None:
        count = len(data["tracks"]["id"])
        self._tracks = np.zeros(count, TRACK)
        # For the fields that an earlier format lacks.
        self._tracks["timeout"], self._tracks["votes"][:, 0] = self._stream["min_timeout"], 1
        self._tracks["classes"][:, 0] = data["tracks"]["class_id"]
        self._tracks["evidence"] = data["tracks"]["hits"]
        self._tracks["first_xyxy"] = np.nan
        self._tracks["first_seconds"] = data["tracks"]["seconds"] - self._stream["max_timeout"]
        for name, values in data["tracks"].items():
            self._tracks[name] = values
        # That format's times are behind by the still times so far.
        self._tracks["seconds"] += data.get("uncounted_seconds", 0.0)
        self._looks = np.zeros((count, data["looks"].shape[1]), np.float32)
        self._looks[: len(data["looks"])] = data["looks"]
        self._stream["count"] = count
        for name in data.keys() & _SAVED_FIELDS:
            self._stream[name] = data[name]
        if size := data.get("frame_size"):
            self._set_frame_size((size[0], size[1]))


class Tracker:
    """Follows one video's objects from frame to frame, from their boxes alone.

    Use one tracker for each video, from one thread at a time.

    Args:
        fps: How many times `update` is called for each second of video.
        **options: `start_confidence`, `confirm_frames`, `lost_seconds`, `min_iou` and
            `min_similarity`, as described in docs/tracking.md.

    Raises:
        SettingsError: An option is unknown or out of range.

    Example:
        >>> tracker = Tracker(fps=25)
        >>> tracker.update([[10, 10, 50, 90], [200, 10, 240, 90]], [0.9, 0.8])
        array([0, 1])
        >>> tracker.update([[203, 10, 243, 90]], [0.8])
        array([1])
    """

    def __init__(self, fps: float = 25, **options: Any) -> None:
        # A Fraction, as PyAV gives, and NumPy's scalars are numbers too.
        if isinstance(fps, bool) or not issubclass(type(fps), Real) or not 0 < fps < math.inf:
            raise SettingsError(f"Tracker: fps cannot be {fps!r}: expected a number above 0")
        parsed = parse_options(TrackOptions, options, "Tracker")
        if parsed.predict:
            raise SettingsError("Tracker: predict works only in a graph, as track(predict=True)")
        self._tracker = StreamTracker(parsed)
        self._fps = float(fps)
        self._frame = 0
        self._embedding_size: int | None = None

    def update(
        self,
        xyxy: ArrayLike,
        scores: ArrayLike,
        class_id: ArrayLike | None = None,
        embeddings: ArrayLike | None = None,
    ) -> NDArray[np.int64]:
        """Track the next frame. Call it for frames without boxes too.

        Args:
            xyxy: Left, top, right and bottom of each box in pixels, of shape (N, 4).
            scores: The detector's confidence in each box, of shape (N,).
            class_id: Whole numbers, of shape (N,). Without them all boxes are of one class.
            embeddings: Appearance vectors of any length, of shape (N, D), with the same D in every
                call. A row of zeros means that the box has none.

        Returns:
            A new int64 array of shape (N,): each box's track id, or -1 for none.

        Raises:
            SettingsError: An argument has the wrong shape or holds anything but finite numbers.
                The tracker is then unchanged.
        """
        boxes = _numbers("xyxy", xyxy, np.float32, ("N", 4))
        rows = len(boxes)
        confidences = _numbers("scores", scores, np.float32, (rows,))
        classes = np.zeros(rows, np.int32)
        if class_id is not None:
            classes = _numbers("class_id", class_id, np.int32, (rows,))
        vectors = None
        if embeddings is not None:
            shape = rows, (self._embedding_size or "D") if rows else "D"
            vectors = _numbers("embeddings", embeddings, np.float64, shape)
            if vectors.size:
                self._embedding_size = vectors.shape[1]
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
            vectors = (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float32)
        seconds, offsets = np.array([self._frame / self._fps]), np.array([0, rows])
        self._frame += 1
        frame = seconds, np.array([True]), offsets
        return self._tracker.update(*frame, boxes, confidences, classes, vectors)[0]


def _numbers(
    name: str, values: ArrayLike, dtype: type[np.generic], shape: tuple[int | str, ...]
) -> NDArray[Any]:
    """A letter in `shape` stands for any length."""

    def refuse(problem: str) -> SettingsError:
        expected = str(shape).replace("'", "")
        return SettingsError(f"Tracker.update: {name} must have shape {expected}, {problem}")

    try:
        given = np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise refuse(f"and hold numbers: {error}") from None
    array = given
    if given.shape == (0,) and len(shape) == 2:
        array = given.reshape(0, shape[1] if isinstance(shape[1], int) else 0)
    if array.ndim != len(shape) or any(
        isinstance(wanted, int) and wanted != length
        for wanted, length in zip(shape, array.shape, strict=True)
    ):
        raise refuse(f"not {given.shape}")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype)
    whole = converted.dtype.kind == "i"
    valid = converted == array if whole else np.isfinite(converted)
    if not valid.all():
        kind = "whole numbers of 32 bits" if whole else "finite numbers"
        raise SettingsError(f"Tracker.update: {name} must hold {kind}, not {array[~valid][0]}")
    return converted
