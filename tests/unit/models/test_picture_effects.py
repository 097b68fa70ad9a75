"""Cropped, oblique, interlaced, HDR and deep grey pictures, in each kernel and on the CPU."""

import copy

import numpy as np
import pytest

from tests.support import reference
from tests.support.scenes import device_of
from tests.unit.models.test_preprocess import LAYOUTS, LEVELS, TOLERANCE, Noise, preprocess
from tests.unit.overlay.test_pictures import assert_close, converted, expected, mild, nv12_of
from videoinfer.analytics.motion import MotionGate, MotionOptions
from videoinfer.devices.gpu import Kernel
from videoinfer.frames import Hdr, HostPicture, Layout, picture_format, stretched_grey
from videoinfer.models.converter import FrameConverter
from videoinfer.models.preprocess import kernel_for, letterbox, upload_rows, whole_frame
from videoinfer.models.settings import Settings

FILTERS = ["bilinear", "pillow_bilinear", "pillow_bicubic"]


def resized(stream, picture, size=(24, 40), interpolation="bilinear", **options):
    settings = Settings(interpolation=interpolation).over(LEVELS)
    return preprocess(stream, [picture], size, "stretch", settings, **options)[0]


def rendered(stream, picture):
    device = device_of(stream)
    return FrameConverter(device).rgb(device.adopt(picture), "checks").transpose(2, 0, 1)


def cells(stream, picture):
    device = device_of(stream)
    return FrameConverter(device).cells([device.adopt(picture)])[0]


def with_components(source, components):
    changed = copy.copy(source)
    changed.components = [plane.astype(source.layout.dtype) for plane in components]
    changed.height, changed.width = components[0].shape
    return changed


def rgb_planes(rgb, **options):
    """A picture of `[3, rows, columns]` levels, which it keeps to 16 bits."""
    format = picture_format(Layout((3,), 2), rgb.shape[:0:-1], np.eye(3, 4) / 257, **options)
    return HostPicture(format, (np.rint(rgb * 257).astype("u2").transpose(1, 2, 0).copy(),))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_deinterlacing(stream, layout):
    for size in (70, 46), (33, 21), (5, 2), (4, 1):
        source = mild(*size, layout)
        whole = with_components(source, [reference.deinterlaced(p) for p in source.components])
        picture = source.picture(interlaced=True)
        np.testing.assert_allclose(resized(stream, picture), whole.rgb(24, 40), atol=TOLERANCE)
        np.testing.assert_allclose(rendered(stream, picture), whole.rgb(*size[::-1]), atol=0.6)
        assert_close(stream, converted(stream, picture), expected(whole, *size))


@pytest.mark.parametrize("interpolation", FILTERS)
def test_a_region_is_deinterlaced_as_in_the_whole_frame(stream, interpolation):
    source, turn = Noise(70, 46), np.array([[0, -1], [1, 0]])
    whole = with_components(source, [reference.deinterlaced(p) for p in source.components])
    for region in (11, 7, 40, 33), (2, 20, 3, 21):
        found, wanted = (
            resized(stream, picture, interpolation=interpolation, region=region)
            for picture in (source.picture(turn=turn, interlaced=True), whole.picture(turn=turn))
        )
        np.testing.assert_allclose(found, wanted, atol=TOLERANCE)


def test_edges_and_thin_lines_that_are_only_flagged_interlaced_are_kept(stream):
    rgb = np.full((3, 30, 20), 100.0)
    rgb[:, 5], rgb[:, 10], rgb[:, 15:22, 4:9], rgb[:, :, 15] = 250, 0, 200, 30
    np.testing.assert_array_equal(rendered(stream, rgb_planes(rgb, interlaced=True)), rgb)


@pytest.mark.parametrize("primaries", ["bt2020", "p3", "bt709"])
@pytest.mark.parametrize("transfer", ["pq", "hlg"])
def test_tone_mapping(stream, transfer, primaries):
    source = Noise(64, 40, "p010", "bt2020")
    picture = source.picture(hdr=Hdr(transfer, primaries))
    for interpolation in FILTERS:
        signal = resized(stream, source.picture(), interpolation=interpolation).astype(float)
        found = resized(stream, picture, interpolation=interpolation)
        errors = np.abs(found - reference.tone_mapped(signal, transfer, primaries))
        # At the gamut's edge a channel is the small difference of large ones, and gamma is steep.
        assert np.percentile(errors, 99.5) < TOLERANCE and errors.max() < 3
    wanted = reference.tone_mapped(source.rgb(40, 64), transfer, primaries)
    assert np.percentile(np.abs(rendered(stream, picture) - wanted), 99.5) < 0.6
    assert_close(stream, converted(stream, picture), nv12_of(wanted))


@pytest.mark.parametrize("transfer", ["pq", "hlg"])
def test_sdr_colours_come_back_and_highlights_stay_apart(stream, transfer):
    rgb = np.random.default_rng(0).integers(15, 206, (3, 16, 16))
    picture = rgb_planes(reference.hdr_signal(rgb, transfer), hdr=Hdr(transfer))
    np.testing.assert_array_equal(rendered(stream, picture), rgb)
    ramp = np.tile(np.linspace(0, 255, 33), (3, 1, 1))
    levels = resized(stream, rgb_planes(ramp, hdr=Hdr(transfer)), (1, 33))[1, 0]
    assert levels[0] < 0.1 and (np.diff(levels) > 0).all() and 250 < levels[-1] <= 255


@pytest.mark.parametrize("transfer", ["pq", "hlg"])
def test_motion_in_hdr_is_measured_in_the_levels_that_are_shown(stream, transfer):
    source, greys = Noise(32, 8, "p010", "bt2020"), np.array([0, 40, 120, 200])
    luma = 256 * (16 + reference.hdr_signal(np.tile(greys, (3, 1)), transfer)[0] * 219 / 255)
    planes = [np.tile(luma.repeat(8), (8, 1)), *np.full((2, 4, 16), 2**15)]
    picture = with_components(source, planes).picture(hdr=Hdr(transfer))
    np.testing.assert_allclose(cells(stream, picture), [greys], atol=0.1)


@pytest.mark.parametrize(("layout", "left", "top"), [("nv12", 10, 4), ("yuv444p", 7, 3)])
def test_a_cropped_picture_is_the_one_cut_by_hand(stream, layout, left, top):
    source, shown = mild(90, 60, layout), {"turn": np.array([[0, 1], [-1, 0]]), "pixel_aspect": 1.5}
    steps = [1, *[2 ** source.layout.chroma_shift[0]] * 2]
    parts = zip(source.components, steps, strict=True)
    cut = [p[top // n : (top + 40) // n, left // n : (left + 60) // n] for p, n in parts]
    cropped = source.picture(crop=(left, top, 30 - left, 20 - top), **shown)
    by_hand = with_components(source, cut).picture(**shown)
    for interpolation in FILTERS:
        found, wanted = (resized(stream, p, (100, 30), interpolation) for p in (cropped, by_hand))
        np.testing.assert_allclose(found, wanted, atol=TOLERANCE)
    for view in rendered, converted, cells:
        np.testing.assert_allclose(view(stream, cropped), view(stream, by_hand), atol=1)


def test_a_motion_gate_watches_its_box_of_a_cropped_picture(stream):
    def opens(left):
        gate, rgb = MotionGate(MotionOptions(hold_seconds=0), (0, 0, 0.5, 1)), np.zeros((3, 16, 96))
        for seconds in 0, 1:
            rgb[..., left : left + 8] = 255 * seconds
            picture = rgb_planes(rgb, crop=(32, 0, 0, 0))
            passes = gate.passes(picture.format, cells(stream, picture), seconds)
        return passes

    assert [left for left in range(0, 96, 8) if opens(left)] == [32, 40, 48, 56]


def test_an_oblique_picture_is_whole_and_has_black_corners(stream):
    rgb = np.random.default_rng(0).integers(50, 200, (3, 30, 50)).astype(float)
    turn = np.array([[0.8, -0.6], [0.6, 0.8]])
    picture = rgb_planes(rgb, turn=turn)
    assert (picture.format.width, picture.format.height) == (58, 54)
    y, x = np.mgrid[:54, :58] + 0.5
    u, v = np.tensordot(turn.T, [x - 29, y - 27], 1) + np.array([25, 15])[:, None, None]
    inside = (np.abs(u - 25) < 25) & (np.abs(v - 15) < 15)
    wanted = np.stack([reference.bilinear(plane, u, v) for plane in rgb]) * inside
    for interpolation in FILTERS:
        found = resized(stream, picture, (54, 58), interpolation)
        np.testing.assert_allclose(found, wanted, atol=TOLERANCE)
    for x0, y0, x1, y1 in (20, 5, 50, 30), (0, 0, 3, 3), (55, 51, 58, 54):
        found = resized(stream, picture, (y1 - y0, x1 - x0), region=(x0, y0, x1, y1))
        np.testing.assert_allclose(found, wanted[:, y0:y1, x0:x1], atol=TOLERANCE)
    np.testing.assert_allclose(rendered(stream, picture), wanted, atol=0.6)
    assert_close(stream, converted(stream, picture), nv12_of(wanted))


def test_deep_grey_is_stretched(stream):
    grey = np.random.default_rng(0).integers(256, size=(32, 48))
    grey[:2], grey[-2:] = 0, 255
    format = picture_format(Layout((3,)), (48, 32), np.eye(3, 4))
    picture = stretched_grey(format, (29_000 + 8 * grey).astype("u2"), 16)
    wanted = np.stack(reference.resized([grey] * 3, (0, 0), 24, 40))
    np.testing.assert_allclose(resized(stream, picture), wanted, atol=TOLERANCE)
    smooth = resized(stream, rgb_planes(np.stack([grey] * 3)), interpolation="pillow_bicubic")
    found = resized(stream, picture, interpolation="pillow_bicubic")
    np.testing.assert_allclose(found, smooth, atol=TOLERANCE)
    np.testing.assert_array_equal(rendered(stream, picture), [grey] * 3)
    assert_close(stream, converted(stream, picture), nv12_of(np.stack([grey] * 3)))
    means = grey.reshape(4, 8, 6, 8).mean(axis=(1, 3))
    np.testing.assert_allclose(cells(stream, picture), means, atol=0.01)


def test_a_row_does_not_depend_on_the_effects_of_its_batch(stream):
    source = mild(50, 30)
    pictures = [source.picture(), source.picture(interlaced=True, hdr=Hdr("hlg")), source.picture()]
    alone = [resized(stream, picture) for picture in pictures]
    np.testing.assert_allclose(preprocess(stream, pictures, (24, 40), "stretch"), alone, atol=1e-3)


@pytest.mark.parametrize("stream", ["emulated"], indirect=True)
def test_ordinary_and_cropped_video_take_the_plain_kernel(stream):
    picture, kernel = stream.device.adopt(Noise(8, 8).picture(crop=(2, 2, 0, 0))), Kernel("a", "b")
    rows = letterbox(picture.format, whole_frame(picture.format), (4, 4), LEVELS)
    assert kernel_for(upload_rows(stream, [picture], rows), kernel) is kernel
