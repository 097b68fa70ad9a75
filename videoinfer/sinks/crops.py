"""Saves the objects that events are about, as JPEG files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from ..errors import writing
from ..frames import Picture
from ..graph.nodes import CropsOptions
from ..models.converter import FrameConverter
from ..models.roi_table import whole_pixels
from ..overlay.regions import Box, pixelate
from ..sources.names import CROPS_ENDING, utc_stamp
from .base import ResultBatch

_QUALITY = 90


def save_crops(
    records: ResultBatch,
    pictures: Sequence[Picture],
    covered: Sequence[Sequence[Box]],
    options: CropsOptions,
    renderer: FrameConverter,
    folder: Path,
) -> None:
    """Give `crop`, a path below `folder`, to each event whose track is in its frame.

    `covered` has, for each frame, the regions to pixelate.
    """
    tracks = records.objects.tracker_id
    if tracks is None:
        return
    for index, extra in records.extras.items():
        saved: dict[int, str] = {}
        start, end = records.ends[index - 1] if index else 0, records.ends[index]
        for event in extra.get("events", ()):
            track = event.get("track_id")
            if type(track) is not int or (options.events and event["type"] not in options.events):
                continue
            if (
                track not in saved
                and track >= 0
                and track in (present := tracks[start:end].tolist())
            ):
                box = records.objects.xyxy[[start + present.index(track)]].astype(float)
                region = whole_pixels(box, pictures[index].format, options.pad)
                saved[track] = name = _name(records, index, track)
                rgb = renderer.rgb(pictures[index], "results", region)
                window = region[0] / ([records.width, records.height] * 2)
                pixelate(rgb, covered[index], tuple(window))
                _write(rgb, folder / name)
            if track in saved:
                event["crop"] = saved[track]


def _name(records: ResultBatch, index: int, track: int) -> str:
    # A camera's frames and tracks count from 0 again in every run.
    stamp = f"{utc_stamp(records.wall_times[index])}-" if records.wall_times else ""
    return f"{records.source}{CROPS_ENDING}/{stamp}{records.frames[index]}-{track}.jpg"


def _write(rgb: NDArray[np.uint8], path: Path) -> None:
    bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])[1]
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg.tobytes())
