"""Gives boxes ids that last from frame to frame, in the manner of ByteTrack."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import SettingsError
from ..options import parse_options
from .motion import uncounted
from .track_options import TrackOptions
from .track_state import STREAM, TRACK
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
_NO_EMBEDDINGS = np.empty((0, 0), np.float32)


class StreamTracker:
    """The tracks of one stream, for one thread at a time.

    Making a process's first one compiles the routine, or loads it from Numba's cache.
    """

    def __init__(self, options: TrackOptions, first_id: int = 0) -> None:
        compiled_run(False), compiled_run(True)
        self._stream = np.zeros(1, STREAM)
        self._stream["next_id"] = first_id
        for name in options.__struct_fields__:
            self._stream[name] = getattr(options, name)
        self._tracks = np.zeros(0, TRACK)
        # Each track's running mean of embeddings.
        self._looks = np.zeros((0, 0), np.float32)
        self._frame_size: tuple[int, int] | None = None
        self._uncounted_seconds = 0.0

    def update(
        self,
        seconds: NDArray[np.float64],
        detected: NDArray[np.bool_],
        offsets: NDArray[np.int64],
        xyxy: NDArray[np.float32],
        scores: NDArray[np.float32],
        class_id: NDArray[np.int32],
        embeddings: NDArray[np.float32] | None,
    ) -> tuple[NDArray[np.int64], Predictions]:
        """Track a run of frames, in one compiled call. Returns each row's id, or -1.

        Frame f has rows offsets[f]:offsets[f + 1]. Where `detected` is False the detector did not
        run, which is no miss. Embeddings have unit length, or are all zero for none.
        """
        frames, rows = len(seconds), len(scores)
        # Compiled code checks no bounds.
        if (
            (len(detected), len(offsets)) != (frames, frames + 1)
            or (xyxy.shape, len(class_id)) != ((rows, 4), rows)
            or (embeddings is not None and len(embeddings) != rows)
        ):
            raise ValueError(f"the arrays do not all describe {frames} frames and {rows} boxes")
        if embeddings is None or not embeddings.size:
            embeddings = _NO_EMBEDDINGS
        elif embeddings.shape[1] != self._looks.shape[1]:
            # The first embeddings, or another model's.
            self._looks = np.zeros((len(self._tracks), embeddings.shape[1]), np.float32)
            self._tracks["has_look"] = False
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
        )
        if count < len(guessed[0]):
            guessed = [array[:count] for array in guessed]
        return ids, Predictions._make(guessed)

    def clock(
        self, seconds: NDArray[np.float64], rests: NDArray[np.float64] | None
    ) -> NDArray[np.float64]:
        """The times to give `update`: less most of the still times, in which nothing moved."""
        if rests is None:
            return seconds - self._uncounted_seconds if self._uncounted_seconds else seconds
        skipped = uncounted(rests, float(self._stream["lost_seconds"][0]))
        totals: NDArray[np.float64] = np.cumsum([self._uncounted_seconds, *skipped])[1:]
        self._uncounted_seconds = float(totals[-1])
        return seconds - totals

    def lose_all(self) -> None:
        """As a frame without boxes would, so that tracks expire over a long gap."""
        self._tracks["active"] = False

    def see_frames_of(self, size: tuple[int, int]) -> None:
        """At another size, a track's pixels may hold another object, so all start anew."""
        if size != self._frame_size:
            if self._frame_size:
                self._stream["count"], self._stream["started"] = 0, False
            self._frame_size = size

    def live_ids(self) -> NDArray[np.int64]:
        """The ids that can still appear: those of active and lost tracks."""
        ids: NDArray[np.int64] = self._tracks["id"][: self._stream["count"][0]]
        return ids[ids >= 0]

    def to_data(self) -> dict[str, Any]:
        """By field name, so that a checkpoint does not depend on how the records are laid out."""
        count = int(self._stream["count"][0])
        return {
            "next_id": int(self._stream["next_id"][0]),
            "started": bool(self._stream["started"][0]),
            "tracks": {name: self._tracks[name][:count].copy() for name in TRACK.names or ()},
            "looks": self._looks[:count].copy(),
            "frame_size": self._frame_size,
            "uncounted_seconds": self._uncounted_seconds,
        }

    def restore(self, data: dict[str, Any]) -> None:
        count = len(data["tracks"]["id"])
        self._tracks = np.zeros(count, TRACK)
        for name, values in data["tracks"].items():
            self._tracks[name] = values
        self._looks = np.zeros((count, data["looks"].shape[1]), np.float32)
        self._looks[: len(data["looks"])] = data["looks"]
        for name, value in ("count", count), ("next_id", data["next_id"]):
            self._stream[name] = value
        self._stream["started"] = data["started"]
        self._frame_size = data.get("frame_size")
        self._uncounted_seconds = data.get("uncounted_seconds", 0.0)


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
