"""The verb `crops`: saves the object of each of the source's events as a JPEG."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, ClassVar

import cv2
import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from ..errors import SettingsError, writing
from ..models.preprocess import whole_pixels
from ..overlay.regions import pixelate
from ..sources.names import CROPS_ENDING, utc_stamp
from .base import ResultBatch, SinkContext, SinkFrame, SinkSource, SourceSink
from .disk_space import DiskSpace

_QUALITY = 90


class CropsOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `crops`."""

    ONE_OR_MORE: ClassVar = ("events",)

    events: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    pad: Annotated[float, Meta(ge=0, le=10)] = 0.1
    pixelate: bool = True


class CropSink(SourceSink[CropsOptions]):
    """Gives `crop`, a path below the output folder, to each event whose track is in its frame."""

    verb, schema, frames = "crops", CropsOptions, "processed"

    @classmethod
    def check(cls, options: CropsOptions, earlier: Sequence[CropsOptions]) -> None:
        if earlier:
            raise SettingsError("a graph has one crops, for all of its events")

    @classmethod
    def require(cls, options: CropsOptions, context: SinkContext) -> None:
        context.require_folder(cls.verb)

    def may_block(self, batch: ResultBatch) -> bool:
        return any("events" in extra for extra in batch.extras.values())

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        with self._going_on():
            for frame in batch.pictures if self.options else ():
                if frame.index in batch.extras:
                    self._save(source, batch, frame, self.options[0])

    def _save(
        self, source: SinkSource, batch: ResultBatch, frame: SinkFrame, options: CropsOptions
    ) -> None:
        index, tracks, folder = frame.index, batch.objects.tracker_id, self.context.config.out
        if index is None or tracks is None or not folder:
            return
        if source.is_live and not self.context.service(DiskSpace).has_room(folder, "crops"):
            return
        start = batch.ends[index - 1] if index else 0
        present, saved = tracks[start : batch.ends[index]].tolist(), dict[int, str]()
        labels = batch.pixelated if options.pixelate else ()
        for event in batch.extras[index].get("events", ()):
            track = event.get("track_id")
            if type(track) is not int or (options.events and event["type"] not in options.events):
                continue
            if track not in saved and track >= 0 and track in present:
                box = batch.objects.xyxy[[start + present.index(track)]].astype(float)
                region = whole_pixels(box, frame.picture.format, options.pad)
                saved[track] = name = _name(source, frame, track)
                rgb = self.context.converter.rgb(frame.picture, "results", region)
                window = region[0] / ([batch.width, batch.height] * 2)
                pixelate(rgb, frame.regions.boxes(labels) if labels else [], tuple(window))
                _write(rgb, folder / name)
            if track in saved:
                event["crop"] = saved[track]


def _name(source: SinkSource, frame: SinkFrame, track: int) -> str:
    # A camera's frames count from 0 again in every run. Retention knows its crops by the stamp.
    stamp = f"{utc_stamp(frame.wall_time)}-" if source.is_live and frame.wall_time else ""
    return f"{source.name}{CROPS_ENDING}/{stamp}{frame.number}-{track}.jpg"


def _write(rgb: NDArray[np.uint8], path: Path) -> None:
    bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])[1]
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.write_bytes(jpeg.tobytes())
        except OSError:
            path.unlink(missing_ok=True)
            raise
