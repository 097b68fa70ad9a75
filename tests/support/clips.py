"""Small clips of known content: a red rectangle that moves right, and a green patch at rest."""

from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np

from videoinfer.media.encode.backends import svt_restrained

COLOURS = {"rectangle": (220, 40, 40), "patch": (30, 200, 60)}
# Red weight, blue weight, H.273 code.
STANDARDS = {
    "bt601": (0.299, 0.114, 6),
    "bt709": (0.2126, 0.0722, 1),
    "bt2020": (0.2627, 0.0593, 9),
}
_QUALITY = {
    "libx264": {"crf": "12", "preset": "veryfast"},
    "libx265": {"crf": "10", "x265-params": "log-level=none:pools=none"},
    "libvpx-vp9": {"crf": "8", "b": "0", "cpu-used": "5"},
    "libsvtav1": {"crf": "10"},
}


def to_yuv(rgb, standard, full_range, bits):
    """Y, Cb and Cr as floats, by the standards' own formulas."""
    red, blue, _ = STANDARDS[standard]
    r, g, b = np.moveaxis(rgb / 255, -1, 0)
    y = red * r + (1 - red - blue) * g + blue * b
    unit, peak = 2 ** (bits - 8), 2**bits - 1
    black, luma, chroma = (0, peak, peak) if full_range else (16 * unit, 219 * unit, 224 * unit)
    differences = (b - y) / (2 - 2 * blue), (r - y) / (2 - 2 * red)
    return [black + luma * y, *(128 * unit + chroma * value for value in differences)]


@dataclass(frozen=True)
class Clip:
    size: tuple[int, int] = (320, 240)  # as shown
    frames: int = 6
    container: str = "mp4"
    codec: str = "libx264"
    pixel_format: str = "yuv420p"
    standard: str = "bt709"
    full_range: bool = False
    tagged: bool = True
    rotation: int = 0  # counter-clockwise, as a player turns it
    mirrored: bool = False
    pixel_aspect: int = 1
    b_frames: int = 2
    index_first: bool = False

    def boxes(self, index):
        x, y = self.size[0] // 80 * 4, self.size[1] // 80 * 4
        left = 2 * x + index * 4 % (12 * x)
        return {
            "rectangle": [left, 3 * y, left + 4 * x, 8 * y],
            "patch": [14 * x, 13 * y, 19 * x, 17 * y],
        }

    def shown(self, index):
        rgb = np.full((self.size[1], self.size[0], 3), 128, np.uint8)
        for label, (x0, y0, x1, y1) in self.boxes(index).items():
            rgb[y0:y1, x0:x1] = COLOURS[label]
        return rgb

    def _frame(self, index):
        rgb = self.shown(index)
        rgb = np.rot90(rgb[:, ::-1] if self.mirrored else rgb, -self.rotation // 90)
        rgb = rgb[:, :: self.pixel_aspect]
        frame = av.VideoFrame(rgb.shape[1], rgb.shape[0], self.pixel_format)
        bits = frame.format.components[0].bits
        components = to_yuv(rgb, self.standard, self.full_range, bits)
        for plane, values in zip(frame.planes, components, strict=True):
            down, across = round(frame.height / plane.height), round(frame.width / plane.width)
            rows = np.frombuffer(memoryview(plane), "u1" if bits == 8 else "<u2")
            rows.reshape(plane.height, -1)[:, : plane.width] = np.rint(values[::down, ::across])
        frame.pts, frame.time_base = index, Fraction(1, 25)
        return frame

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        frames = [self._frame(index) for index in range(self.frames)]
        options = {"movflags": "faststart"} if self.index_first else {}
        with av.open(f"file:{path}", "w", self.container, container_options=options) as out:
            stream = out.add_stream(
                self.codec, 25, _QUALITY.get(self.codec, {"qmin": "2", "qmax": "2"})
            )
            codec = stream.codec_context
            codec.width, codec.height = frames[0].width, frames[0].height
            codec.pix_fmt, codec.thread_count = self.pixel_format, 1
            codec.gop_size, codec.max_b_frames = 12, self.b_frames
            codec.sample_aspect_ratio = Fraction(self.pixel_aspect)
            if self.tagged:
                codec.colorspace = STANDARDS[self.standard][2]
                codec.color_range = 2 if self.full_range else 1
            if self.rotation or self.mirrored:
                stream.set_display_rotation(self.rotation, hflip=self.mirrored)
            with svt_restrained():
                out.start_encoding()
            for frame in [*frames, None]:
                out.mux(stream.encode(frame))
        return path

    def check(self, results, every=1):
        """Assert that these are the clip's frames, in order, each with its own two boxes."""
        assert [result.frame for result in results] == list(range(0, self.frames, every))
        for result in results:
            assert (result.width, result.height) == self.size
            assert abs(result.time - result.frame / 25) < 0.002
            self.check_objects(result.objects, result.frame)

    def check_objects(self, objects, index):
        found = dict(zip(objects.labels, objects.xyxy, strict=True))
        assert found.keys() == COLOURS.keys(), f"frame {index}: a colour is wrong"
        for label, box in self.boxes(index).items():
            # Chroma blurs at an edge, and the model counts pure pixels alone. A frame is 4 pixels.
            slack = 3 + max(self.size) / 250 + 2 * (self.pixel_aspect - 1)
            np.testing.assert_allclose(found[label], box, atol=slack)
            assert abs(found[label][::2].mean() - np.mean(box[::2])) < 1.9 + max(self.size) / 640
