"""Short clips of known content, with which to try decoders."""

from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from ..errors import OutputError
from .encode.backends import svt_restrained

SAMPLE_FRAMES = 5
_WIDTH, _HEIGHT = 384, 256
_QUIET_X265 = {"x265-params": "log-level=none:pools=none"}
# The encoder, its pixel format and its options.
SAMPLES: dict[str, tuple[str, str, dict[str, str]]] = {
    "h264": ("libx264", "yuv420p", {}),
    "hevc": ("libx265", "yuv420p", _QUIET_X265),
    "hevc 10-bit": ("libx265", "yuv420p10le", _QUIET_X265),
    "av1": ("libsvtav1", "yuv420p", {"preset": "11"}),
    "vp9": ("libvpx-vp9", "yuv420p", {"b": "2M", "cpu-used": "8"}),
    "vp8": ("libvpx", "yuv420p", {"b": "2M"}),
    "mpeg2": ("mpeg2video", "yuv420p", {"b": "2M"}),
    "mpeg4": ("mpeg4", "yuv420p", {"b": "2M"}),
}


def sample_frame(number: int) -> NDArray[np.uint8]:
    """RGB ramps that differ across, down and from frame to frame."""
    y, x = np.indices((_HEIGHT, _WIDTH))
    return np.dstack([x // 2 + 30, y * 3 // 4 + 30, np.full_like(x, 40 + 40 * number)]).astype("u1")


def write_sample(codec: str, path: Path) -> None:
    """An untagged BT.601 clip in Matroska."""
    encoder, pixel_format, options = SAMPLES[codec]
    if encoder not in av.codecs_available:
        raise OutputError(f"it was not tried, since this PyAV has no {encoder} to make a clip with")
    with av.open(path, "w", "matroska") as container:
        stream: Any = container.add_stream(encoder, 25, dict(options))
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = _WIDTH, _HEIGHT, pixel_format
        with svt_restrained():
            container.start_encoding()
        for number in range(SAMPLE_FRAMES):
            frame = av.VideoFrame.from_ndarray(sample_frame(number), "rgb24")
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
