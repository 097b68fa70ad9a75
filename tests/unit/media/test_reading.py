"""Finding files, and reading each with the right colours, orientation and times."""

import os
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

import videoinfer as vi
from tests.support.clips import COLOURS, Clip
from tests.support.reading import opened
from videoinfer.media.decode.timestamps import Clock

HEVC10 = {"codec": "libx265", "pixel_format": "yuv420p10le"}
CLIPS = {
    "plain.mp4": Clip(frames=30),
    "turned.mp4": Clip(size=(240, 320), rotation=-90),
    "upside down.mp4": Clip(rotation=180),
    "mirrored.mp4": Clip(mirrored=True),
    "turned and mirrored.mp4": Clip(rotation=90, mirrored=True),
    "full range.mp4": Clip(pixel_format="yuvj420p", full_range=True),
    "bt601.mp4": Clip(standard="bt601"),
    "untagged sd.mp4": Clip(standard="bt601", tagged=False),
    "untagged hd.mp4": Clip(size=(1280, 720), tagged=False),
    "hevc 10.mp4": Clip(**HEVC10),
    "bt2020.mp4": Clip(**HEVC10, standard="bt2020"),
    "hevc 444.mp4": Clip(codec="libx265", pixel_format="yuv444p"),
    "h264 10.mp4": Clip(pixel_format="yuv420p10le"),
    "h264 422.mp4": Clip(pixel_format="yuv422p"),
    "odd.webm": Clip(container="webm", codec="libvpx-vp9", size=(321, 241)),
    "odd width.webm": Clip(container="webm", codec="libvpx-vp9", size=(321, 240)),
    "av1.mkv": Clip(container="matroska", codec="libsvtav1"),
    "wide pixels.mp4": Clip(size=(640, 240), pixel_aspect=2),
    "stream.ts": Clip(container="mpegts", frames=20),
    "mpeg2.ts": Clip(container="mpegts", codec="mpeg2video"),
    "mpeg4.mp4": Clip(codec="mpeg4", standard="bt601"),
    "reordered.avi": Clip(container="avi", frames=20),
    "raw.h264": Clip(container="h264"),
    "mjpeg.avi": Clip(
        container="avi",
        codec="mjpeg",
        pixel_format="yuvj422p",
        standard="bt601",
        full_range=True,
        b_frames=0,
    ),
    "12:30 100%d é.mp4": Clip(),
}
ON_EVERY_NVDEC = [
    "plain.mp4",
    "turned.mp4",
    "full range.mp4",
    "hevc 10.mp4",
    "odd width.webm",
    "stream.ts",
]


def run_folder(folder, model, **options):
    results = {}
    with vi.Pipeline(vi.Graph(lambda stream: stream.infer(model)), **options) as pipeline:
        pipeline.add_source(folder)
        for result in pipeline:
            results.setdefault(result.source, []).append(result)
    return results, pipeline.summary()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    for name, clip in CLIPS.items():
        clip.write(folder / name)
    return folder


def test_formats(each_device, folder, shapes_model, subtests):
    results, summary = run_folder(folder, shapes_model, **each_device)
    for name, clip in CLIPS.items():
        with subtests.test(name):
            assert summary["sources"][name]["status"] == "ok"
            clip.check(results[name])


def test_nvdec_frames_are_never_copied(cuda, folder, shapes_model):
    results, summary = run_folder(folder, shapes_model, **cuda, require_zero_copy=True)
    for name in ON_EVERY_NVDEC:
        assert summary["sources"][name]["decoder"] == "nvdec"
        CLIPS[name].check(results[name])
    assert "zero copy is required, but NVDEC" in summary["sources"]["mjpeg.avi"]["message"]
    moved = {name for name, total in summary["copies"].items() if total["count"]}
    assert not [name for name in moved if name.startswith(("pixels", "tensors"))]


def test_a_reused_decoder_carries_nothing_over(cuda, folder, shapes_model, tmp_path):
    names = [
        "plain.mp4",
        "upside down.mp4",
        "mirrored.mp4",
        "bt601.mp4",
        "stream.ts",
        "hevc 10.mp4",
    ]
    for index in range(120):
        name = names[index * 7 % 11 % len(names)]
        os.link(folder / name, tmp_path / f"{index:03} {name}")
    results, summary = run_folder(tmp_path, shapes_model, **cuda, require_zero_copy=True)
    for name, source in summary["sources"].items():
        assert source["status"] == "ok"
        CLIPS[name[4:]].check(results[name])


def test_a_size_change_in_mid_stream(each_device, shapes_model, tmp_path):
    parts = [
        Clip(container="mpegts", b_frames=0, size=size)
        for size in [(320, 240), (640, 360), (256, 192)]
    ]
    joined = b"".join(part.write(tmp_path / "part.ts").read_bytes() for part in parts)
    (tmp_path / "part.ts").write_bytes(joined)
    results = list(vi.run(tmp_path, model=shapes_model, **each_device))
    assert [round(result.time * 25) for result in results] == list(range(18))
    for result in results:
        assert (result.width, result.height) == parts[result.frame // 6].size
        parts[result.frame // 6].check_objects(result.objects, result.frame % 6)


@pytest.mark.parametrize("name", ["still.jpg", "100%d.png", "still.bmp"])
def test_still_images(each_device, shapes_model, tmp_path, name):
    clip = Clip(frames=1)
    (tmp_path / name).write_bytes(cv2.imencode(name[-4:], clip.shown(0)[..., ::-1])[1].tobytes())
    clip.check(list(vi.run(tmp_path / name, model=shapes_model, **each_device)))


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_file_cut_short_is_partial(each_device, shapes_model, tmp_path, share):
    clip = Clip(frames=24, b_frames=0, index_first=True)
    path = clip.write(tmp_path / "cut.mp4")
    with av.open(path) as container:
        packet = list(container.demux())[12]
        os.truncate(path, packet.pos + int(packet.size * share))
    results, summary = run_folder(tmp_path, shapes_model, **each_device)
    assert summary["sources"]["cut.mp4"]["status"] == "partial"
    Clip(frames=12).check(results["cut.mp4"][:12])


def test_clock_starts_at_zero_and_never_goes_back():
    clock = Clock(tick_seconds=0.01, frame_seconds=0.04)
    times = [clock.advance(stamp) for stamp in [500, 504, 520, None, 528, 10, 14, 14]]
    assert times == pytest.approx([0, 0.04, 0.2, 0.24, 0.28, 0.32, 0.36, 0.4])


def test_a_png_with_a_colour_profile_and_a_turn(shapes_model, tmp_path):
    clip, exif = Clip(frames=1), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    stored = Image.fromarray(clip.shown(0)).transpose(Image.Transpose.ROTATE_90)
    stored.save(tmp_path / "shot.png", icc_profile=profile, exif=exif)
    clip.check(list(vi.run(tmp_path, model=shapes_model, device="cpu")))


def test_a_path_that_the_system_refuses_fails_alone(shapes_model, tmp_path, caplog):
    path = Clip().write(tmp_path / ("long" * 62 + ".mp4"))
    results = list(vi.run([tmp_path / ("x" * 300), path], model=shapes_model, device="cpu"))
    Clip().check(results)
    assert len(f"{results[0].source}.jsonl") < 255 and "xxx: " in caplog.text


@pytest.mark.parametrize(
    ("clip", "untagged"),
    [
        (Clip(frames=1, standard="bt709", tagged=False), "bt709"),
        (Clip(frames=1, size=(1280, 720), standard="bt601", tagged=False), "bt601"),
        (Clip(frames=1, standard="bt709"), "bt601"),
    ],
)
def test_the_matrix_of_untagged_video_can_be_chosen(clip, untagged, tmp_path):
    with opened(clip.write(tmp_path / "a.mp4"), untagged=untagged) as reader:
        _, picture = reader.read()
    samples = [plane[len(plane) // 4, plane.shape[1] // 5, 0] for plane in picture.planes]
    assert picture.format.to_rgb @ [*samples, 1] == pytest.approx(COLOURS["rectangle"], abs=4)


def test_dv_changes_its_aspect_from_frame_to_frame(tmp_path):
    with (tmp_path / "tape.dv").open("wb") as tape:
        for aspect in (Fraction(16, 15), Fraction(64, 45), Fraction(16, 15)):
            encoder = av.CodecContext.create("dvvideo", "w")
            encoder.width, encoder.height, encoder.pix_fmt = 720, 576, "yuv420p"
            encoder.framerate, encoder.sample_aspect_ratio = Fraction(25), aspect
            frame = av.VideoFrame.from_ndarray(np.zeros((864, 720), np.uint8), "yuv420p")
            (packet,) = encoder.encode(frame) + encoder.encode()
            tape.write(bytes(packet) * 2)
    with opened(tmp_path / "tape.dv", threads=4) as reader:
        widths = [picture.format.width for _, picture in iter(reader.read, None)]
    assert widths == [768, 768, 1024, 1024, 768, 768]


@pytest.mark.parametrize("name", ["photo.heic", "heic in disguise.jpg", "photo.DNG"])
def test_images_of_which_only_a_part_would_be_read(shapes_model, tmp_path, name):
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic" if "heic" in name else b"II*\0")
    with pytest.raises(vi.SourceError, match="convert it to JPEG"):
        list(vi.run(tmp_path / name, model=shapes_model, device="cpu"))
