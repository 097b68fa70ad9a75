"""Any picture becomes upright BT.709 NV12, on every device, against a float64 reference."""

import numpy as np
import pytest

from tests.support import reference
from tests.support.clips import STANDARDS
from tests.support.scenes import (
    busy_result,
    device_of,
    extent,
    grey,
    luma,
    noise,
    nv12_picture,
    objects,
    only,
    painted,
    result,
    scene_of,
)
from tests.unit.models.test_preprocess import LAYOUTS, Noise, with_pitch
from videoinfer.devices.gpu import GpuStream
from videoinfer.errors import CopyForbidden
from videoinfer.frames import HostPicture, rgb_picture
from videoinfer.overlay.canvas import canvas_size
from videoinfer.overlay.painter import Painter

# In levels. The kernel rounds once, and OpenCV after each step.
GPU_TOLERANCE, CPU_TOLERANCE = 0.55, 2
TURNS = {
    "right": ([[0, -1], [1, 0]], np.rot90),
    "left": ([[0, 1], [-1, 0]], lambda plane: np.rot90(plane, -1)),
    "over": ([[-1, 0], [0, -1]], lambda plane: np.rot90(plane, 2)),
    "mirrored": ([[-1, 0], [0, 1]], np.fliplr),
    "transposed": ([[0, 1], [1, 0]], np.transpose),
}


def mild(*arguments):
    """Noise inside the RGB cube, where the reference clips nothing."""
    source = Noise(*arguments)
    middle = 2 ** (source.bits - 1)
    source.components = [
        (middle + (plane.astype(int) - middle) // narrowing).astype(plane.dtype)
        for plane, narrowing in zip(source.components, (3, 5, 5), strict=True)
    ]
    return source


def nv12_of(rgb):
    red, blue, _ = STANDARDS["bt709"]
    y = np.tensordot([red, 1 - red - blue, blue], rgb, 1)
    chroma = np.dstack([(rgb[2] - y) / (1 - blue), (rgb[0] - y) / (1 - red)]) * 112 / 255 + 128
    height, width = y.shape
    blocks = chroma.reshape(height // 2, 2, width // 2, 2, 2).mean(axis=(1, 3))
    return np.vstack([16 + y * 219 / 255, blocks.reshape(height // 2, width)])


def expected(source, width, height):
    rows, columns = np.mgrid[: height + height % 2, : width + width % 2]
    across, down = source.width / width, source.height / height
    planes = [
        reference.bilinear(source.components[0], (columns + 0.5) * across, (rows + 0.5) * down)
    ]
    shift_x, shift_y = source.layout.chroma_shift
    x, y = (columns // 2 * 2 + 1, rows // 2 * 2 + 1) if shift_x else (columns + 0.5, rows + 0.5)
    for plane in source.components[1:]:
        planes.append(reference.bilinear(plane, x * across / 2**shift_x, y * down / 2**shift_y))
    return nv12_of(reference.to_rgb(*planes, source.standard, source.full_range, source.bits))


def converted(stream, picture, size=None):
    device, size = device_of(stream), size or canvas_size(picture.format)
    stored = with_pitch(picture, device) if isinstance(stream, GpuStream) else picture
    return Painter(device).paint(stored, only(), size).copy()


def assert_close(stream, found, wanted):
    tolerance = GPU_TOLERANCE if isinstance(stream, GpuStream) else CPU_TOLERANCE
    np.testing.assert_allclose(found, wanted, atol=tolerance, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_matrix_range_and_odd_size(stream, layout):
    for standard in ("bt601", "bt709", "bt2020"):
        for full_range in (False, True):
            for size in [(70, 18), (33, 21), (1, 1)]:
                source = mild(*size, layout, standard, full_range)
                assert_close(stream, converted(stream, source.picture()), expected(source, *size))


@pytest.mark.parametrize("layout", ["nv12", "yuv420p"])
def test_ordinary_pictures_pass_unchanged(stream, layout):
    source = Noise(90, 50, layout)
    y, cb, cr = source.components
    wanted = np.vstack([y, np.dstack([cb, cr]).reshape(25, 90)])
    np.testing.assert_array_equal(converted(stream, source.picture()), wanted)


def test_saturated_colours_keep_their_hue(stream):
    source = Noise(16, 2, "yuv420p", "bt601", True)
    # Black, the primaries, the secondaries and white, as JPEG has them.
    levels = [
        np.repeat([[0, 76, 150, 29, 226, 179, 105, 255]] * 2, 2, axis=1),
        [[128, 85, 44, 255, 1, 171, 212, 128]],
        [[128, 255, 21, 107, 149, 1, 235, 128]],
    ]
    source.components = [np.array(plane, np.uint8) for plane in levels]
    np.testing.assert_allclose(converted(stream, source.picture()), expected(source, 16, 2), atol=2)


def test_rgb(stream):
    rgb = np.random.default_rng(0).integers(256, size=(25, 41, 3), dtype=np.uint8)
    padded = np.pad(rgb, [(0, 1), (0, 1), (0, 0)], "edge").transpose(2, 0, 1)
    assert_close(stream, converted(stream, rgb_picture(rgb)), nv12_of(padded.astype(float)))


@pytest.mark.parametrize("turn", TURNS)
def test_rotated_pictures_come_out_upright(stream, turn):
    matrix, store = TURNS[turn]
    for source in (mild(40, 40), mild(90, 50, "yuv420p", "bt601"), mild(31, 17, "yuv444p")):
        found = converted(stream, source.picture(store, turn=np.array(matrix)))
        assert_close(stream, found, expected(source, source.width, source.height))


def test_pixels_come_out_square(stream):
    source = mild(48, 30)
    found = converted(stream, source.picture(pixel_aspect=4 / 3))
    assert_close(stream, found, expected(source, 64, 30))


def test_rows_may_run_backwards_in_host_memory(stream):
    picture = mild(40, 20, "yuv420p", "bt601").picture()
    backwards = HostPicture(picture.format, tuple(p[::-1].copy()[::-1] for p in picture.planes))
    found = Painter(device_of(stream)).paint(backwards, only(), (40, 20))
    np.testing.assert_array_equal(found, painted(only(), picture))


@pytest.mark.parametrize("layout", ["nv12", "yuv444p"])
@pytest.mark.parametrize("standard", ["bt709", "bt601"])
def test_another_size_is_letterboxed(stream, layout, standard):
    source = mild(40, 60, layout, standard)
    for size, (x0, y0, x1, y1) in {(100, 30): (40, 0, 60, 30), (60, 130): (0, 20, 60, 110)}.items():
        wanted, inner = grey(size).astype(float), expected(source, x1 - x0, y1 - y0)
        luma(wanted)[:] = 16
        wanted[y0:y1, x0:x1] = luma(inner)
        wanted[size[1] :][y0 // 2 : y1 // 2, x0:x1] = inner[y1 - y0 :]
        assert_close(stream, converted(stream, source.picture(), size), wanted)


def test_the_drawing_follows_a_letterboxed_picture(stream):
    scene = only(result(objects([20, 40, 100, 80])), boxes=True)
    found = painted(scene, size=(300, 60), device=device_of(stream))
    assert extent(luma(found) > 128) == (110, 20, 150, 40)


def test_the_source_is_not_written_to(stream):
    device, picture = device_of(stream), nv12_picture(noise())
    stored = device.adopt(picture)
    found = Painter(device).paint(stored, scene_of(busy_result(0), pixelate=("face",)), (200, 120))
    assert found.flags.c_contiguous and (found != noise()).mean() > 0.2
    for plane, original in zip(
        device.fetch(stored).planes, nv12_picture(noise()).planes, strict=True
    ):
        np.testing.assert_array_equal(plane, original)


def test_an_odd_canvas_is_refused(stream):
    with pytest.raises(ValueError, match="even width and height, not 201x120"):
        painted(only(), size=(201, 120), device=device_of(stream))


@pytest.mark.parametrize("stream", ["emulated", "gpu"], indirect=True)
def test_a_frame_costs_one_small_upload_and_one_counted_download(stream):
    device, scene = stream.device, scene_of(result(objects([20, 40, 100, 80])))
    painter, picture = Painter(device), device.adopt(nv12_picture(grey()))
    painter.paint(picture, scene, (200, 120))
    before = device.copies.totals()
    painter.paint(picture, scene, (200, 120))
    added = {
        name: (total["count"] - before[name]["count"], total["bytes"] - before[name]["bytes"])
        for name, total in device.copies.totals().items()
        if total != before[name]
    }
    shapes = 4 + 1 + len("person0.87")
    assert added == {"parameters_to_device": (1, 32 * shapes), "pixels_to_host": (1, grey().size)}

    device.copies.require_zero_copy = True
    with pytest.raises(CopyForbidden):
        painter.paint(picture, scene, (200, 120))
