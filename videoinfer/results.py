"""What the runtime hands back for each frame."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True, eq=False)
class Objects:
    """The objects of one frame as parallel host arrays, each model's best first.

    Attributes:
        xyxy: float32 `[n, 4]` corners, in upright, square pixels of the frame.
        confidence: float32 `[n]`.
        class_id: int32 `[n]`.
        labels: `[n]` class names.
        models: `[n]` names of the models that found them.
        tracker_id: None where nothing is tracked.
    """

    xyxy: NDArray[np.float32]
    confidence: NDArray[np.float32]
    class_id: NDArray[np.int32]
    labels: NDArray[np.object_]
    models: NDArray[np.object_]
    tracker_id: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self, index: int | slice | Sequence[int] | NDArray[Any]) -> Objects:
        """Select by position, slice, list or mask: `objects[objects.labels == "car"]`."""
        rows = [index] if isinstance(index, int | np.integer) else index
        return Objects(
            self.xyxy[rows],
            self.confidence[rows],
            self.class_id[rows],
            self.labels[rows],
            self.models[rows],
            None if self.tracker_id is None else self.tracker_id[rows],
        )


def join_objects(parts: Sequence[Objects]) -> Objects:
    """The objects of one or more untracked parts, end to end."""
    if len(parts) == 1:
        return parts[0]
    return Objects(
        np.concatenate([part.xyxy for part in parts]),
        np.concatenate([part.confidence for part in parts]),
        np.concatenate([part.class_id for part in parts]),
        np.concatenate([part.labels for part in parts]),
        np.concatenate([part.models for part in parts]),
    )


@dataclass(slots=True, eq=False)
class Result:
    """One processed frame.

    Attributes:
        source: The source's name.
        frame: Position in the video from 0, skipped frames included.
        time: Seconds from the first frame.
        width: Of the upright frame, in square pixels.
        height: Likewise.
        objects: What the models found.
    """

    source: str
    frame: int
    time: float
    width: int
    height: int
    objects: Objects
