"""Small JPEGs as data URLs. Each is encoded afresh, so no file's own bytes reach the page."""

import base64
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...devices.base import CpuDevice
from ...media.decode.demuxer import TrackChoice
from ...media.decode.video_reader import VideoReader
from ...models.converter import FrameConverter
from ..inventory import FolderSource

_CROP_BOX, _FRAME_BOX = (160, 160), (480, 360)
_QUALITY = 75
# By then a fade from black is over, and tracks have their ids. Going further costs decoding.
_FRAMES_READ = 25
_VIDEOS_TRIED = 3


class Thumbnail(NamedTuple):
    """A JPEG as a data URL, and its size."""

    url: str
    width: int
    height: int


def crop_thumbnail(folder: Path, relative: str) -> Thumbnail | None:
    """None unless it is a JPEG inside the folder. A rule can put any path into an event."""
    with suppress(OSError, ValueError, Image.DecompressionBombError, Warning):
        path = Path(os.path.realpath(folder / relative))
        if path.is_relative_to(os.path.realpath(folder)) and path.is_file():
            with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
                return _thumbnail(path, _CROP_BOX)
    return None


def picture_thumbnail(rgb: NDArray[np.uint8]) -> Thumbnail:
    return _encoded(Image.fromarray(rgb), _CROP_BOX)


def source_thumbnail(source: FolderSource) -> Thumbnail | None:
    track = source.entry and source.entry.track
    for path in _videos_of(source):
        choice = TrackChoice(track=track.number if track and path not in source.videos else None)
        with (
            suppress(OSError),
            closing(VideoReader(path, choice=choice)) as reader,
        ):
            picture = None
            for _ in range(_FRAMES_READ):
                if frame := reader.read():
                    _, picture = frame
            if picture:
                jpeg = FrameConverter(CpuDevice()).jpeg(picture, 2 * _FRAME_BOX[0])
                return _thumbnail(io.BytesIO(jpeg), _FRAME_BOX)
    return None


def _videos_of(source: FolderSource) -> Iterator[Path]:
    """The newest annotated ones, or the input, unless another file has taken its place."""
    # Even one that cannot be read rules the input out, since it may have been meant to hide people.
    if source.has_videos:
        yield from filter(os.path.isfile, source.videos[::-1][:_VIDEOS_TRIED])
    # Only the stats of a finished file are sure to tell of a published one.
    elif source.stats and source.stats.finished and (entry := source.entry):
        path, stamp = Path(os.fsdecode(entry.path)), entry.stamp
        if source.first_file:
            path, stamp = path / Path(source.first_file).name, None
        with suppress(OSError, ValueError):
            if path.is_file() and not (stamp and stamp.difference(path)):
                yield path


def _thumbnail(jpeg: Path | io.BytesIO, box: tuple[int, int]) -> Thumbnail:
    with Image.open(jpeg, formats=["JPEG"]) as image:
        return _encoded(image, box)


def _encoded(image: Image.Image, box: tuple[int, int]) -> Thumbnail:
    image.thumbnail(box)
    small, encoded = image.convert("RGB"), io.BytesIO()
    # Pillow would carry a comment over.
    small.info.clear()
    small.save(encoded, "JPEG", quality=_QUALITY, optimize=True)
    content = base64.b64encode(encoded.getvalue()).decode()
    return Thumbnail(f"data:image/jpeg;base64,{content}", *small.size)
