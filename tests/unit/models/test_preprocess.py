"""The fused kernel and its CPU reference against one in float64."""

from dataclasses import dataclass

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support import reference
from videoinfer.devices.gpu import GpuStream
from videoinfer.frames import (
    DevicePicture,
    HostPicture,
    Layout,
    picture_format,
    rgb_picture,
    yuv_to_rgb,
)
from videoinfer.models.crops import crop_rows
from videoinfer.models.preprocess import (
    InputLayout,
    PreprocessKernel,
    join_rows,
    letterbox,
    upload_rows,
    whole_frame,
)
from videoinfer.models.settings import Settings

# In levels of 0-255, on noise, where a position that is off by 1/1000 pixel costs 0.3.
TOLERANCE = 0.1
LAYOUTS = {
    "nv12": (Layout((1, 2), 1, (1, 1)), 8),
    "p010": (Layout((1, 2), 2, (1, 1)), 16),
    "yuv420p": (Layout((1, 1, 1), 1, (1, 1)), 8),
    "yuv422p10": (Layout((1, 1, 1), 2, (1, 0)), 10),
    "yuv444p": (Layout((1, 1, 1)), 8),
}
LEVELS = Settings(scale=1.0)


@dataclass
class Noise:
    """Random samples, so that any pixel read from the wrong place shows."""

    width: int
    height: int
    layout_name: str = "nv12"
    standard: str = "bt709"
    full_range: bool = False

    def __post_init__(self):
        self.layout, self.bits = LAYOUTS[self.layout_name]
        across, down = self.layout.chroma_shift
        chroma = -(-self.height >> down), -(-self.width >> across)
        random = np.random.default_rng(self.width)
        self.components = [
            random.integers(2**self.bits, size=shape).astype(self.layout.dtype)
            for shape in [(self.height, self.width), chroma, chroma]
        ]

    def picture(self, store=lambda plane: plane, **orientation):
        y, cb, cr = (store(plane) for plane in self.components)
        groups = [[y], [cb, cr]] if self.layout.planes == (1, 2) else [[y], [cb], [cr]]
        to_rgb = yuv_to_rgb(self.standard, full_range=self.full_range, bits=self.bits)
        format = picture_format(self.layout, y.shape[::-1], to_rgb, **orientation)
        return HostPicture(format, tuple(np.dstack(group) for group in groups))

    def rgb(self, rows, columns):
        stretched = reference.resized(self.components, self.layout.chroma_shift, rows, columns)
        return reference.to_rgb(*stretched, self.standard, self.full_range, self.bits)


def with_pitch(picture, device):
    """On the GPU with rows that are longer than the picture, as decoders leave them."""
    padded = [
        np.pad(plane, [(0, 0), (0, 13), (0, 0)], constant_values=99) for plane in picture.planes
    ]
    stored = device.adopt(HostPicture(picture.format, tuple(padded)))
    return DevicePicture(picture.format, stored.pointers, stored.pitches, stored)


def preprocess(stream, pictures, size, resize, settings=LEVELS, region=None, **tensor):
    settings = Settings(resize=resize).over(settings)
    regions = [
        np.array([region], float) if region else whole_frame(item.format) for item in pictures
    ]
    rows = join_rows(
        [letterbox(p.format, r, size, settings) for p, r in zip(pictures, regions, strict=True)]
    )
    return preprocess_rows(stream, pictures, rows, size, settings, **tensor)


def preprocess_rows(stream, pictures, rows, size, settings, dtype="f4", **layout):
    kernel = PreprocessKernel(settings, InputLayout(is_uint8=dtype == "u1", **layout))
    blank = 77 if dtype == "u1" else np.nan
    result = np.full((len(pictures), *kernel.layout.shape(size)), blank, dtype)
    if isinstance(stream, GpuStream):
        images = stream.scratch("images", result.shape, dtype)
        stream.upload(result, images, "checks")
        stored = [with_pitch(picture, stream.device) for picture in pictures]
        kernel.launch(stream, upload_rows(stream, stored, rows), images)
        stream.download(images, result, "checks")
        stream.wait()
    else:
        for row in zip(pictures, rows, result, strict=True):
            kernel.fill(*row)
    return result


def test_one_batch_of_every_layout_colour_and_size(stream):
    sizes = [(200, 114), (61, 97), (33, 21), (96, 64), (2, 2)]
    batch = [
        Noise(*sizes[(index + len(standard) + full) % 5], layout, standard, full)
        for index, layout in enumerate(LAYOUTS)
        for standard in ("bt601", "bt709", "bt2020")
        for full in (False, True)
    ]
    found = preprocess(stream, [noise.picture() for noise in batch], (64, 96), "stretch")
    np.testing.assert_allclose(found, [noise.rgb(64, 96) for noise in batch], atol=TOLERANCE)


@pytest.mark.parametrize(
    ("size", "resize", "rows", "columns"),
    [
        ((192, 108), "letterbox", slice(14, 50), slice(0, 64)),
        ((50, 122), "letterbox", slice(0, 64), slice(19, 45)),
        ((192, 108), "letterbox_top_left", slice(0, 36), slice(0, 64)),
    ],
)
def test_letterbox(stream, size, resize, rows, columns):
    noise = Noise(*size)
    expected = np.full((3, 64, 64), 114.0)
    expected[:, rows, columns] = noise.rgb(rows.stop - rows.start, columns.stop - columns.start)
    found = preprocess(stream, [noise.picture()], (64, 64), resize)
    np.testing.assert_allclose(found[0], expected, atol=TOLERANCE)


def test_a_crop_equals_the_region_cut_by_hand(stream):
    whole, cut = Noise(120, 80), Noise(30, 24)
    y, cb, cr = whole.components
    cut.components = [y[10:34, 40:70], cb[5:17, 20:35], cr[5:17, 20:35]]
    found = preprocess(stream, [whole.picture()], (50, 70), "stretch", region=(40, 10, 70, 34))
    np.testing.assert_allclose(found[0], cut.rgb(50, 70), atol=TOLERANCE)


@pytest.mark.parametrize(
    ("turn", "store"),
    [
        ([[0, -1], [1, 0]], np.rot90),
        ([[0, 1], [-1, 0]], lambda plane: np.rot90(plane, -1)),
        ([[-1, 0], [0, -1]], lambda plane: np.rot90(plane, 2)),
        ([[-1, 0], [0, 1]], np.fliplr),
        ([[0, 1], [1, 0]], np.transpose),
    ],
)
def test_turned_pictures_come_out_upright(stream, turn, store):
    noise = Noise(90, 50)
    picture = noise.picture(store, turn=np.array(turn))
    assert (picture.format.width, picture.format.height) == (90, 50)
    found = preprocess(stream, [picture], (32, 48), "stretch")
    np.testing.assert_allclose(found[0], noise.rgb(32, 48), atol=TOLERANCE)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 0.002), ("f2", 0.004)])
def test_bgr_mean_std_and_fill(stream, dtype, tolerance):
    mean, std = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.25])
    settings = Settings(channels="bgr", mean=tuple(mean), std=tuple(std), fill=7.0)
    noise, levels = Noise(80, 40), np.full((3, 32, 32), 7.0)
    levels[:, :16] = noise.rgb(16, 32)[::-1]
    found = preprocess(
        stream, [noise.picture()], (32, 32), "letterbox_top_left", settings, dtype=dtype
    )
    expected = (levels / 255 - mean[:, None, None]) / std[:, None, None]
    np.testing.assert_allclose(found[0], expected, atol=tolerance)


def test_focus(stream):
    noise = Noise(70, 50)
    x = noise.rgb(24, 40)
    expected = np.concatenate([x[:, ::2, ::2], x[:, 1::2, ::2], x[:, ::2, 1::2], x[:, 1::2, 1::2]])
    found = preprocess(stream, [noise.picture()] * 2, (24, 40), "stretch", channels=12)
    np.testing.assert_allclose(found, [expected] * 2, atol=TOLERANCE)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 0.1), ("f2", 0.2), ("u1", 0.6)])
@pytest.mark.parametrize(("colours", "channels"), [("bgr", 3), ("grey", 3), (None, 1)])
def test_layouts_and_types(stream, channels_last, dtype, tolerance, colours, channels):
    noise, expected = Noise(80, 40), np.full((3, 24, 40), 114.0)
    expected[:, 2:22] = rgb = noise.rgb(20, 40)
    if colours != "bgr":
        expected[:, 2:22] = cv2.cvtColor(rgb.transpose(1, 2, 0).astype("f4"), cv2.COLOR_RGB2GRAY)
    expected = expected[::-1][:channels].transpose((1, 2, 0) if channels_last else (0, 1, 2))
    layout = {"dtype": dtype, "channels": channels, "channels_last": channels_last}
    settings = Settings(channels=colours, scale=1.0)
    found = preprocess(stream, [noise.picture()] * 2, (24, 40), "letterbox", settings, **layout)
    np.testing.assert_allclose(found, [expected] * 2, atol=tolerance)


@pytest.mark.parametrize(("width", "kept"), [(45, 27), (46, 28), (200, 40)])
def test_fit_height_pads_on_the_right_or_squeezes(stream, width, kept):
    noise, expected = Noise(width, 20), np.full((3, 12, 40), 114.0)
    expected[..., :kept] = noise.rgb(12, kept)
    found = preprocess(stream, [noise.picture()], (12, 40), "fit_height")
    np.testing.assert_allclose(found[0], expected, atol=TOLERANCE)


def sampled(rgb, x, y):
    """At positions counted from the centre of the first pixel."""
    return np.array([reference.bilinear(rgb[..., c], x + 0.5, y + 0.5) for c in range(3)])


@pytest.mark.parametrize("resize", ["affine", "affine_udp"])
@pytest.mark.parametrize("box", [(30.3, 20.2, 45.1, 50.9), (0, 1.5, 70, 20), (60, 30, 90, 70)])
def test_an_affine_crop_has_its_surroundings_and_is_padded_past_the_frame(stream, resize, box):
    rgb, settings = smooth_rgb(90, 70), Settings(resize=resize, crop_fraction=0.8, fill=0)
    picture, (x0, y0, x1, y1) = rgb_picture(rgb), box
    width = 1.25 * max(x1 - x0, (y1 - y0) * 24 / 32)
    x, y = np.meshgrid(
        (x0 + x1) / 2 + width * np.linspace(-0.5, 0.5, 24, resize == "affine_udp"),
        (y0 + y1) / 2 + width * 32 / 24 * np.linspace(-0.5, 0.5, 32, resize == "affine_udp"),
    )
    expected = sampled(rgb, x, y) * ((x >= 0) & (x <= 89) & (y >= 0) & (y <= 69))
    rows = crop_rows(picture.format, np.array([box]), (32, 24), settings)
    found = preprocess_rows(stream, [picture], rows, (32, 24), settings.over(LEVELS))
    np.testing.assert_allclose(found[0], expected, atol=TOLERANCE)


@pytest.mark.parametrize("interpolation", ["bilinear", "pillow_bicubic"])
@pytest.mark.parametrize("radians", [0, 0.5, -2.0])
def test_a_crop_along_a_turned_box(stream, radians, interpolation):
    rgb = smooth_rgb(90, 70)
    stored = rgb_picture(np.rot90(rgb))
    turn = np.array([[0, -1], [1, 0]])
    format = picture_format(stored.format.layout, (70, 90), stored.format.to_rgb, turn=turn)
    settings = Settings(resize="stretch", interpolation=interpolation).over(LEVELS)
    boxes, obb = (
        np.array([[10, 20, 40, 30]] * 2),
        np.array([[44, 33.5, 30, 10, radians], [np.nan] * 5]),
    )
    rows = crop_rows(format, boxes, (10, 30), settings, 0, obb)
    found = preprocess_rows(
        stream, [HostPicture(format, stored.planes)] * 2, rows, (10, 30), settings
    )
    along, across = np.meshgrid(np.arange(30) - 14.5, np.arange(10) - 4.5)
    points = 43.5 + 33j + (along + 1j * across) * np.exp(1j * radians)
    np.testing.assert_allclose(found[0], sampled(rgb, points.real, points.imag), atol=TOLERANCE)
    np.testing.assert_allclose(found[1], rgb[20:30, 10:40].transpose(2, 0, 1), atol=TOLERANCE)


def test_rgb_of_the_right_size_passes_unchanged(stream):
    rgb = np.random.default_rng(0).integers(256, size=(24, 40, 3), dtype=np.uint8)
    found = preprocess(stream, [rgb_picture(rgb)], (24, 40), "letterbox")
    np.testing.assert_array_equal(found[0], rgb.transpose(2, 0, 1))


def smooth_rgb(width, height):
    """Detailed, but without the overshoot that Pillow clips between its two passes."""
    return np.random.default_rng(0).integers(60, 196, size=(height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize("filter_name", ["bilinear", "bicubic"])
@pytest.mark.parametrize("frame", [(301, 170), (20, 31), (200, 12)])
def test_antialiasing_matches_pillow(stream, frame, filter_name):
    rgb, settings = smooth_rgb(*frame), Settings(interpolation=f"pillow_{filter_name}").over(LEVELS)
    expected = np.array(
        Image.fromarray(rgb).resize((48, 32), Image.Resampling[filter_name.upper()])
    )
    upright = rgb_picture(rgb)
    turn = np.array([[0, -1], [1, 0]])
    format = picture_format(Layout((3,)), frame[::-1], np.eye(3, 4), turn=turn)
    turned = HostPicture(format, (np.rot90(rgb).copy(),))
    for found in preprocess(stream, [upright, turned], (32, 48), "stretch", settings):
        # Pillow rounds to whole levels after each pass.
        np.testing.assert_allclose(found, expected.transpose(2, 0, 1), atol=1.2)


def test_antialiasing_reads_subsampled_chroma(stream):
    noise, settings = Noise(90, 50), Settings(interpolation="pillow_bilinear").over(LEVELS)
    planes = [
        plane.repeat(90 // plane.shape[1], 1).repeat(50 // len(plane), 0)
        for plane in noise.components
    ]
    small = [
        np.array(Image.fromarray(p.astype("f4")).resize((24, 16), Image.BILINEAR)) for p in planes
    ]
    found = preprocess(stream, [noise.picture()], (16, 24), "stretch", settings)
    np.testing.assert_allclose(
        found[0], reference.to_rgb(*small, "bt709", False, 8), atol=TOLERANCE
    )


@pytest.mark.parametrize(
    ("frame", "resized", "corner"),
    [((301, 170), (56, 32), (14, 2)), ((50, 121), (32, 77), (2, 24))],
)
def test_centre_crop_is_a_resize_of_the_short_side_and_a_cut(stream, frame, resized, corner):
    rgb = smooth_rgb(*frame)
    settings = Settings(interpolation="pillow_bilinear", crop_fraction=0.875).over(LEVELS)
    box = (*corner, corner[0] + 28, corner[1] + 28)
    expected = np.array(Image.fromarray(rgb).resize(resized, Image.BILINEAR).crop(box))
    found = preprocess(stream, [rgb_picture(rgb)], (28, 28), "center_crop", settings)
    np.testing.assert_allclose(found[0], expected.transpose(2, 0, 1), atol=1.2)
