"""`Tracker`: the tracker by itself, for boxes that the caller has found."""

import math
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...errors import SettingsError
from ...util.options import parse_options
from .stream import StreamTracker, TrackOptions


class Tracker:
    """Follows one video's objects from frame to frame, from their boxes alone.

    Use one tracker for each video, from one thread at a time.

    Args:
        fps: How many times `update` is called for each second of video.
        **options: `start_confidence`, `confirm_frames`, `lost_seconds`, `min_iou` and
            `min_similarity`, as described in docs/reference/lua.md.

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
