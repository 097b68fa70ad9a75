"""Make the clips in examples/videos, and the engine check's picture, from scikit-image's photos.

Usage: pip install av scikit-image && python examples/make_videos.py
"""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from skimage import data, io, transform

ROOT = Path(__file__).parent.parent
FRAMES, RATE = 12, 6
BT709, LIMITED_RANGE = 1, 1


def write_zoom(photo: np.ndarray, path: Path, width: int, height: int) -> None:
    """A slow push into the upper middle of the photo."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, {"crf": "24"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = LIMITED_RANGE
        widest = min(photo.shape[1] / width, photo.shape[0] / height)
        for index in range(FRAMES):
            scale = widest * (1 - 0.01 * index)
            columns, rows = round(width * scale), round(height * scale)
            left, top = (photo.shape[1] - columns) // 2, (photo.shape[0] - rows) // 4
            view = np.ascontiguousarray(photo[top : top + rows, left : left + columns])
            frame = av.VideoFrame.from_ndarray(view, "rgb24").reformat(
                width, height, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            frame.pts, frame.time_base = index, Fraction(1, RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


if __name__ == "__main__":
    videos = ROOT / "examples" / "videos"
    write_zoom(data.astronaut(), videos / "astronaut.mp4", 384, 512)
    write_zoom(data.chelsea(), videos / "cat.mp4", 448, 296)
    write_zoom(data.coffee(), videos / "coffee.mp4", 592, 400)
    small = transform.resize(data.astronaut(), (256, 256), preserve_range=True).round()
    io.imsave(ROOT / "videoinfer" / "models" / "astronaut.jpg", small.astype(np.uint8))
