"""`DepthMap`: a model's depths, and where they lie in the frame."""

import base64
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_LEVELS = 0xFFFF


def rounded(depth: float) -> float:
    """To five significant digits, since the scale of a relative depth can be anything."""
    return float(f"{depth:.5g}")


class DepthMap:
    """The depths that a model gave for a frame or a region, without any padding.

    Attributes:
        values: float32 `[rows, columns]`, at the model's resolution with `maps`, or else thinned.
        box: The left, top, right and bottom in the frame that those cover.
    """

    __slots__ = ("_is_written", "_shape", "_window", "box", "values")

    def __init__(
        self,
        values: NDArray[np.float32],
        box: tuple[float, float, float, float],
        window: tuple[int, int, int, int],
        shape: tuple[int, int],
        is_written: bool,
    ) -> None:
        self.values, self.box = values, box
        # The pixels that the model saw, and the frame's height and width.
        self._window, self._shape = window, shape
        self._is_written = is_written

    def to_array(self) -> NDArray[np.float32]:
        """The frame's `(height, width)` pixels, interpolated. NaN where the model did not look."""
        import cv2

        (x0, y0, x1, y1), (scale, corner) = self._window, self._grid()
        offset = (np.array([x0, y0]) + 0.5 - corner) * scale - 0.5
        warp, flags = np.column_stack([np.diag(scale), offset]), cv2.WARP_INVERSE_MAP
        pixels = np.full(self._shape, np.nan, np.float32)
        pixels[y0:y1, x0:x1] = cv2.warpAffine(
            self.values,
            warp,
            (x1 - x0, y1 - y0),
            flags=flags | cv2.INTER_LINEAR,
            borderMode=cv2.BORDER_REPLICATE,
        )
        return pixels

    def at(self, points: ArrayLike) -> NDArray[np.float32]:
        """The nearest value to each x and y of `[..., 2]`. NaN where the model did not look."""
        points, (scale, corner) = np.asarray(points, float), self._grid()
        is_seen = ((points >= self._window[:2]) & (points <= self._window[2:])).all(axis=-1)
        last = np.subtract(self.values.shape[::-1], 1)
        cells = np.clip(np.nan_to_num((points - corner) * scale), 0, last).astype(int)
        return np.where(is_seen, self.values[cells[..., 1], cells[..., 0]], np.float32(np.nan))

    def _grid(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The map's cells per frame pixel along x and y, and its top left corner in the frame."""
        corner, end = np.reshape(self.box, (2, 2))
        return self.values.shape[::-1] / (end - corner), corner

    def _to_record(self) -> dict[str, Any] | None:
        """A 16-bit PNG, in which 0 is no value and any other level is `offset + level * scale`."""
        if not self._is_written:
            return None
        import cv2

        values = self.values.astype(float)
        is_finite = np.isfinite(values)
        low, high = float(values[is_finite].min()), float(values[is_finite].max())
        scale = (high - low) / (_LEVELS - 1)
        levels = np.where(is_finite, np.rint((values - low) / (scale or 1)) + 1, 0)
        png = base64.b64encode(cv2.imencode(".png", levels.astype(np.uint16))[1].data).decode()
        box = [round(edge, 1) + 0.0 for edge in self.box]
        return {"box": box, "offset": low - scale, "scale": scale, "png": png}
