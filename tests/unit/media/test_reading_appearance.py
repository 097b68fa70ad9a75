"""Files and cameras give what a player shows: geometry, fields, HDR and deep grey."""

import math
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

import videoinfer as vi
from tests.fakes.nvdec import FakeNvdecPool
from tests.support import jobs, reference
from tests.support.clips import COLOURS, STANDARDS, Clip, to_yuv
from tests.support.containers import (
    STREAMED_MATROSKA,
    box,
    clean_aperture,
    edit_matroska,
    edit_mp4,
    projection_roll,
)
from tests.support.decoders import FAKES, REAL, rig_of
from tests.support.live_reading import decoded_live
from tests.support.reading import opened, read_all, resume_points
from videoinfer.devices.base import CpuDevice
from videoinfer.models.converter import FrameConverter
from videoinfer.server.images import decode_image

SIZE, CROP = (320, 240), (20, 12, 8, 28)
SCENE = Clip(SIZE).shown(0)
CUT = SCENE[12:-28, 20:-8]
MATROSKA_CROP = {"crop_left": 20, "crop_top": 12, "crop_right": 8, "crop_bottom": 28}
OPTIONS = {
    "libx264": {"crf": "4", "preset": "veryfast", "g": "3"},
    "libx265": {"crf": "6", "preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
    "libvpx-vp9": {"crf": "4", "b": "0", "cpu-used": "8"},
    "mpeg2video": {"qmin": "1", "qmax": "2"},
}
TRANSFERS = {"pq": 16, "hlg": 18}


def write(path, images=(SCENE,) * 3, codec="libx264", *, matrix=None, **context):
    """BT.709, or BT.2020 for HDR. `context` has attributes of the encoder."""
    standard = "bt2020" if context.get("color_trc") in (16, 18) else "bt709"
    context = {"pix_fmt": "yuv420p", "colorspace": 9 if standard == "bt2020" else 1} | context
    muxing = STREAMED_MATROSKA if path.suffix in (".mkv", ".webm") else {}
    with av.open(path, "w", container_options=muxing) as file:
        stream = file.add_stream(codec, 25, dict(OPTIONS.get(codec, {})))
        height, width = images[0].shape[:2]
        for name, value in (context | {"width": width, "height": height}).items():
            setattr(stream.codec_context, name, value)
        if matrix:
            a, b, c, d = (round(value * 65536) for value in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        for number, image in enumerate(images):
            frame = av.VideoFrame(width, height, "yuv444p16le")
            for plane, values in zip(frame.planes, to_yuv(image, standard, False, 16), strict=True):
                plane.update(np.rint(values).astype("<u2"))
            frame = frame.reformat(format=context["pix_fmt"], interpolation="AREA")
            frame.pts = number
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def write_hdr(path, transfer, codec="libx265"):
    signal = np.moveaxis(reference.hdr_signal(np.moveaxis(SCENE, -1, 0), transfer), 0, -1)
    pixels = "yuv420p" if codec == "libvpx-vp9" else "yuv420p10le"
    tags = {"pix_fmt": pixels, "color_trc": TRANSFERS[transfer], "color_primaries": 9}
    return write(path, [signal] * 3, codec, **tags)


def write_interlaced(path, codec="libx264", order="tff"):
    """The bottom field shows another moment."""
    woven = SCENE.copy()
    woven[1::2] = np.roll(SCENE, 24, axis=1)[1::2]
    # Each field has chroma rows of its own, which subsampling the whole frame would mix.
    fields = [to_yuv(woven[n::2], "bt709", False, 8) for n in (0, 1)]
    frame = av.VideoFrame(*SIZE, "yuv420p")
    for index, plane in enumerate(frame.planes):
        step = 2 if index else 1
        rows = np.stack([field[index][::step, ::step] for field in fields], axis=1)
        plane.update(np.rint(rows).astype("u1"))
    flagging = av.filter.Graph()
    flagging.link_nodes(
        flagging.add_buffer(
            width=SIZE[0], height=SIZE[1], format="yuv420p", time_base=Fraction(1, 25)
        ),
        flagging.add("setfield", order),
        flagging.add("buffersink"),
    ).configure()
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, 25, OPTIONS[codec] | {"flags": "+ildct+ilme"})
        context = stream.codec_context
        context.width, context.height, context.colorspace = *SIZE, 1
        for frame.pts in range(3):
            flagging.push(frame)
            file.mux(stream.encode(flagging.pull()))
        file.mux(stream.encode())
    return path


def from_file(path, hardware=None):
    with opened(path, hardware=hardware) as reader:
        pictures = [picture for _, picture in iter(reader.read, None)]
        assert reader.fault() is None
    renderer = FrameConverter(CpuDevice())
    return [renderer.rgb(picture, "checks") for picture in pictures]


def from_camera(path, hardware=None):
    renderer = FrameConverter(CpuDevice())
    return [renderer.rgb(picture, "checks") for picture in decoded_live(path, hardware)]


def assert_shows(images, wanted):
    assert {image.shape for image in images} == {wanted.shape}
    for image in images:
        # The rest are at edges, where chroma is blurred. Each shape covers 4% or more.
        assert (np.abs(image - wanted.astype(int)).max(axis=-1) < 10).mean() > 0.975


def assert_every_reader_shows(path, wanted):
    for read in from_file, from_camera:
        for hardware in None, FakeNvdecPool():
            assert_shows(read(path, hardware), wanted)


def stretched(image, width):
    return cv2.resize(image, (width, len(image)))


def turned(degrees):
    """Clockwise, inside the frame that encloses it."""
    cos, sin = math.cos(math.radians(degrees)), abs(math.sin(math.radians(degrees)))
    size = round(320 * cos + 240 * sin), round(320 * sin + 240 * cos)
    warp = cv2.getRotationMatrix2D((159.5, 119.5), -degrees, 1)
    warp[:, 2] += np.subtract(size, SIZE) / 2
    return cv2.warpAffine(SCENE, warp, size)


CLAP, SQUARE = clean_aperture(SIZE, CROP), box(b"pasp", 1, 1)
# The display matrix, further boxes, the track's size, and what is shown.
MP4 = {
    "clean aperture": (None, CLAP, None, CUT),
    "and its track size": (None, CLAP, (292, 200), CUT),
    "and a pixel aspect": (None, CLAP + box(b"pasp", 2, 1), None, stretched(CUT, 584)),
    "and a turn": ((0, 1, -1, 0), CLAP, None, np.rot90(CUT, -1)),
    "aperture too large": (None, clean_aperture(SIZE, (-8, 0, 0, 0)), None, SCENE),
    "track size": (None, b"", (480, 240), stretched(SCENE, 480)),
    "stretch": ((1.5, 0, 0, 1), b"", None, stretched(SCENE, 480)),
    "stretch of square pixels": ((1.5, 0, 0, 1), SQUARE, None, stretched(SCENE, 480)),
    "stretch and turn": ((0, 1.5, -1, 0), b"", None, np.rot90(stretched(SCENE, 480), -1)),
    "zoom": ((2, 0, 0, 2), b"", None, SCENE),
    "30 degrees": ((0.866, 0.5, -0.5, 0.866), b"", None, turned(30)),
    "half a degree": ((1, 0.008, -0.008, 1), b"", None, SCENE),
    "no area": ((1, 0, 1, 0), SQUARE, None, SCENE),
}
MATROSKA = {
    "crop": (MATROSKA_CROP, CUT),
    "display size": ({"display_width": 480, "display_height": 240}, stretched(SCENE, 480)),
    "both": (MATROSKA_CROP | {"display_width": 584, "display_height": 200}, stretched(CUT, 584)),
    "crop that the aspect undoes": (
        {"crop_bottom": 60, "display_width": 1280, "display_height": 540},
        stretched(SCENE[:180], 427),
    ),
    "quarter roll": ({"elements": projection_roll(90)}, np.rot90(SCENE)),
    "roll": ({"elements": projection_roll(30)}, turned(-30)),
}


@pytest.mark.parametrize("name", MP4)
def test_mp4_geometry(name, tmp_path):
    matrix, boxes, track_size, wanted = MP4[name]
    path = edit_mp4(write(tmp_path / "a.mp4", matrix=matrix), boxes, track_size)
    assert_every_reader_shows(path, wanted)


@pytest.mark.parametrize("name", MATROSKA)
def test_matroska_geometry(name, tmp_path):
    elements, wanted = MATROSKA[name]
    assert_every_reader_shows(edit_matroska(write(tmp_path / "a.mkv"), **elements), wanted)


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("a.mov", "prores", "yuv422p10le"),
        ("a.mov", "mpeg2video", "yuv420p"),
        ("a.mov", "rawvideo", "uyvy422"),
        ("a.mov", "rawvideo", "rgb24"),
        ("a.mov", "v210", "yuv422p10le"),
        ("a.mp4", "png", "rgb24"),
    ],
)
def test_a_clean_aperture_with_any_codec(name, codec, pixels, tmp_path):
    path = edit_mp4(write(tmp_path / name, codec=codec, pix_fmt=pixels), CLAP)
    assert {image.shape for image in from_file(path)} == {CUT.shape}


def test_a_crop_that_would_leave_nothing_is_ignored(tmp_path):
    path = edit_mp4(write(tmp_path / "a.mp4"), clean_aperture((1000, 240), (200, 0, 200, 0)))
    # The container claims a width that the codec does not have.
    data = bytearray(path.read_bytes())
    at = data.index(b"avc1", data.rindex(b"stsd")) + 28
    data[at : at + 2] = (1000).to_bytes(2)
    path.write_bytes(data.replace(b"tkhd", b"free"))
    assert_every_reader_shows(path, SCENE)


def test_a_stretch_past_the_size_limit_is_refused(tmp_path):
    path = edit_mp4(write(tmp_path / "a.mp4", matrix=(100, 0, 0, 1)), SQUARE)
    with pytest.raises(vi.SourceError, match="32000x240 is past the limit"):
        from_file(path)


def test_an_oblique_video_resumes(tmp_path):
    path = write(tmp_path / "a.mp4", [SCENE] * 12, matrix=MP4["30 degrees"][0])
    mark = resume_points(path)[10]
    assert mark.target and read_all(path, start=mark)[0] == read_all(path)[0][10:]


@pytest.mark.parametrize("order", ["tff", "bff"])
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.ts", "mpeg2video")])
def test_interlaced_video_shows_its_top_field(name, codec, order, tmp_path):
    assert_every_reader_shows(write_interlaced(tmp_path / name, codec, order), SCENE)


def test_an_interlaced_png_has_no_fields(tmp_path):
    rgb = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype="u1")
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 16, 16, "rgb24"
    encoder.options = {"flags": "+ildct"}
    [packet] = encoder.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")) + encoder.encode(None)
    (tmp_path / "a.png").write_bytes(packet)
    assert bytes(packet)[28] == 1  # Adam7
    np.testing.assert_array_equal(from_file(tmp_path / "a.png"), [rgb])


@pytest.mark.parametrize("transfer", ["pq", "hlg"])
def test_hdr_video_has_the_colours_of_sdr(transfer, tmp_path):
    assert_every_reader_shows(write_hdr(tmp_path / "a.mp4", transfer), SCENE)


@pytest.mark.parametrize("matrix", ["ycgco", "ictcp"])
def test_other_matrices_than_ycbcr(matrix, tmp_path):
    """By H.273's and BT.2100's formulas."""
    rgb, tags = np.moveaxis(SCENE, -1, 0) / 255, {"colorspace": 8}
    mix = np.array([[1, 2, 1], [-1, 2, -1], [2, 0, -2]]) / 4
    if matrix == "ictcp":
        to_lms = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
        lms = np.tensordot(to_lms @ reference.FROM_BT709["bt2020"], rgb**2.4, 1)
        rgb = reference.hdr_signal(255 * lms ** (1 / 2.4), "pq", "bt709") / 255
        mix = np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096
        tags = {"colorspace": 14, "color_trc": 16, "color_primaries": 9}
    # The RGB of which `write` makes these samples.
    red, blue, _ = STANDARDS["bt2020" if matrix == "ictcp" else "bt709"]
    y, cb, cr = np.tensordot(mix, rgb, 1)
    r, b = y + (2 - 2 * red) * cr, y + (2 - 2 * blue) * cb
    image = 255 * np.dstack([r, (y - red * r - blue * b) / (1 - red - blue), b])
    path = write(tmp_path / "a.mp4", [image] * 3, "libx265", pix_fmt="yuv420p10le", **tags)
    assert_every_reader_shows(path, SCENE)


def test_a_transfer_that_only_the_container_names(tmp_path):
    assert_every_reader_shows(write_hdr(tmp_path / "a.webm", "hlg", "libvpx-vp9"), SCENE)


def test_transfer_and_interlacing_may_change_in_mid_stream(tmp_path):
    parts = [
        write_hdr(tmp_path / "a.h264", "pq", "libx264"),
        write_hdr(tmp_path / "b.h264", "hlg", "libx264"),
        write(tmp_path / "c.h264", color_trc=1),
        write_interlaced(tmp_path / "d.h264"),
        write(tmp_path / "e.h264"),
    ]
    path = tmp_path / "all.h264"
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    assert_every_reader_shows(path, SCENE)
    frames, _ = read_all(path, threads=3)
    assert len(frames) == 15 and read_all(path, start=resume_points(path)[10])[0] == frames[10:]


@pytest.mark.parametrize("kind", [*FAKES, *REAL])
def test_hardware_decoders_keep_fields_tags_and_crops(kind, tmp_path, monkeypatch):
    with rig_of(kind, monkeypatch) as rig:
        clips = [
            (write_interlaced(tmp_path / "top.mp4"), SCENE),
            (write_interlaced(tmp_path / "bottom.ts", "mpeg2video", "bff"), SCENE),
            (write_hdr(tmp_path / "pq.mp4", "pq"), SCENE),
            (write_hdr(tmp_path / "hlg.webm", "hlg", "libvpx-vp9"), SCENE),
            (edit_mp4(write(tmp_path / "crop.mp4"), CLAP), CUT),
        ]
        renderer = FrameConverter(rig.device)
        for path, wanted in clips:
            with rig.device.activate(), opened(path, hardware=rig.pool) as reader:
                pictures = [picture for _, picture in iter(reader.read, None)]
                assert reader.decoder == rig.name or rig.name != "nvdec", reader.software_reason
            assert_shows([renderer.rgb(picture, "checks") for picture in pictures], wanted)


def test_models_and_annotated_videos_get_what_is_shown(each_device, shapes_model, tmp_path):
    (folder := tmp_path / "in").mkdir()
    write_interlaced(folder / "fields.mp4")
    edit_mp4(write_hdr(folder / "hlg.mp4", "hlg"), CLAP)
    flags = [word for key, value in each_device.items() for word in (f"--{key}", value)]
    jobs.command(
        "run", folder, "--model", shapes_model, "--out", tmp_path / "out", "--video", *flags
    )
    for name, corner in ("fields.mp4", (0, 0)), ("hlg.mp4", CROP[:2]):
        [record, *_] = jobs.records(tmp_path / "out" / f"{name}.jsonl")
        boxes = {item["label"]: item["box"] for item in record["objects"]}
        with av.open(tmp_path / "out" / f"{name}.annotated.mp4") as file:
            frame = next(file.decode(video=0))
        assert (frame.colorspace, frame.color_primaries, frame.color_trc) == (1, 1, 1)
        for label, stored in Clip(SIZE).boxes(0).items():
            x0, y0, x1, y1 = wanted = np.subtract(stored, corner * 2)
            np.testing.assert_allclose(boxes[label], wanted, atol=5)
            colour = frame.to_ndarray(format="rgb24")[(y0 + y1) // 2, (x0 + x1) // 2]
            np.testing.assert_allclose(colour, COLOURS[label], atol=12)


RAMP = np.tile(np.arange(256, dtype="u2"), (16, 1))


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize(("black", "gain"), [(0, 16), (0, 64), (7000, 4), (28_800, 8), (0, 256)])
def test_a_narrow_range_of_deep_grey_is_stretched(suffix, black, gain, tmp_path):
    path, samples = tmp_path / f"a.{suffix}", black + gain * RAMP
    samples[0, :2] = 0, 65_535  # A dead pixel and a hot one.
    cv2.imwrite(path, samples)
    images = from_file(path)
    if suffix == "png":
        images.append(FrameConverter(CpuDevice()).rgb(decode_image(path.read_bytes()), "checks"))
    for image in images:
        np.testing.assert_allclose(image[1:], np.dstack([RAMP[1:]] * 3), atol=1)


@pytest.mark.parametrize(
    ("samples", "darkest", "brightest"),
    [(RAMP * 128, 0, 127), (RAMP * 0 + 30_000, 117, 117), (RAMP % 4, 0, 12)],
    ids=["half the range", "flat", "noise on black"],
)
def test_other_deep_grey_keeps_its_brightness(samples, darkest, brightest, tmp_path):
    cv2.imwrite(tmp_path / "a.png", samples)
    [image] = from_file(tmp_path / "a.png")
    assert (int(image.min()), int(image.max())) == pytest.approx((darkest, brightest), abs=1)


@pytest.mark.parametrize("pixels", ["gray16le", "gray12le"])
def test_deep_grey_video_is_stretched_as_its_range_drifts(pixels, tmp_path):
    with av.open(path := tmp_path / "a.mkv", "w") as file:
        stream = file.add_stream("ffv1", 25)
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = 256, 16, pixels
        for black in 100, 900, 3000:
            frame = av.VideoFrame(256, 16, pixels)
            frame.planes[0].update(black + 2 * RAMP)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    for read in from_file, from_camera:
        np.testing.assert_array_equal(read(path), [np.dstack([RAMP] * 3)] * 3)
