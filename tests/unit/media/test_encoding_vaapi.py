"""VAAPI's encoders, stood in for and real, and the trial of any encoder."""

import sys
from dataclasses import replace

import av
import pytest

from tests.conftest import emulate_gpus
from tests.fakes import vaapi
from tests.support.decoders import need_library
from tests.support.encoded import CODECS, check_video, noise, setup, steady, write
from tests.support.running import run_graph
from videoinfer import devices
from videoinfer.media import vaapi as nodes
from videoinfer.media.encode import backends
from videoinfer.media.encode.backends import CodecSettings, EncodeOptions, try_encoder
from videoinfer.media.encode.file_writer import FileWriter


@pytest.fixture
def machine(monkeypatch):
    return vaapi.Machine().install(monkeypatch)


def on_vaapi(path, **options):
    return FileWriter(path, replace(setup(**options), vaapi_nodes=nodes.render_nodes()))


@pytest.mark.parametrize("codec", CODECS)
def test_a_video_with_a_checkpoint(machine, tmp_path, codec):
    video = on_vaapi(tmp_path / "a.mp4", codec=codec)
    write(video, steady(6))
    video.checkpoint()
    write(video, steady(6, 6), 6)
    video.finish(lambda: False)
    assert (video.encoder, video.software_reason) == (f"{codec}_vaapi", None)
    check_video(video.path, steady(12))


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"encodes": ()}, "vainfo"), ({"pads_to": 48}, "makes 256x96 of 256x64")],
)
def test_software_takes_what_the_driver_refuses_or_pads(machine, tmp_path, change, reason):
    vars(machine).update(change)
    video = on_vaapi(tmp_path / "a.mp4")
    write(video, steady(3))
    video.finish(lambda: False)
    assert video.encoder == "libx264" and reason in video.software_reason
    check_video(video.path, steady(3))


@pytest.mark.parametrize(
    ("device", "decoder", "encoder"),
    [
        ("hip", "software", ("h264_vaapi", "/dev/dri/renderD128")),
        ("cpu", "vaapi:/dev/dri/renderD129", ("h264_vaapi", "/dev/dri/renderD129")),
        ("cpu", "auto", ("libx264", None)),
    ],
)
def test_when_it_is_tried(
    machine, monkeypatch, shapes_model, videos, tmp_path, device, decoder, encoder
):
    emulate_gpus(monkeypatch)
    monkeypatch.delattr(backends, "open_nvenc")
    options = {"device": device, "engine": "onnxruntime", "decoder": decoder, "out": tmp_path}
    path = videos.folder / "gate/c.MKV"
    _, summary = run_graph(lambda s: (s.infer(shapes_model), s.video()), path, **options)
    (video,) = summary["sources"]["c.MKV"]["videos"]
    assert (video["encoder"], video["software_reason"]) == (encoder[0], None)
    assert (encoder in machine.opened) == ("vaapi" in encoder[0])
    # Each of the 7 frames goes up to VAAPI's encoder, and before that to a GPU device.
    uploads = 7 * (("vaapi" in encoder[0]) + (device == "hip"))
    assert summary["copies"]["pixels_to_device"]["count"] == uploads


@pytest.mark.parametrize(
    ("device", "decoder", "driverless", "own", "taken"),
    [
        ("cpu", "vaapi", [128], None, 129),
        ("hip", "auto", [128], None, 129),
        ("hip", "software", [128], None, 129),
        ("hip", "auto", [], 129, 129),
        ("hip", "software", [], 129, 129),
        ("hip", "auto", [129], 129, 128),
        ("hip", "vaapi:/dev/dri/renderD128", [], 129, 128),
    ],
)
def test_which_node_decodes_and_encodes(
    machine, monkeypatch, shapes_model, videos, tmp_path, device, decoder, driverless, own, taken
):
    emulate_gpus(monkeypatch)
    monkeypatch.setitem(sys.modules, "rocpydecode", None)
    machine.driverless = [f"/dev/dri/renderD{number}" for number in driverless]
    monkeypatch.setattr(nodes, "_SYSFS", tmp_path)
    if own:
        (tmp_path / f"renderD{own}").mkdir()
        (tmp_path / f"renderD{own}/device").symlink_to("../0000:03:00.0")
    options = {"device": device, "engine": "onnxruntime", "decoder": decoder, "out": tmp_path}
    path = videos.folder / "gate/c.MKV"
    _, summary = run_graph(lambda s: (s.infer(shapes_model), s.video()), path, **options)
    source = summary["sources"]["c.MKV"]
    assert source["decoder"] == ("software" if decoder == "software" else "vaapi")
    assert source["videos"][0]["encoder"] == "h264_vaapi"
    assert {node for _, node in machine.opened} == {f"/dev/dri/renderD{taken}"}


def test_trying_an_encoder(monkeypatch):
    cpu = devices.open_device("cpu")
    assert [try_encoder("software", codec, cpu) for codec in CODECS] == [None] * 3
    assert "Use --device cuda" in try_encoder("nvenc", "h264", cpu)
    if "h264_vaapi" not in av.codecs_available:
        assert "conda install -c conda-forge av" in try_encoder("vaapi", "h264", cpu)
    vaapi.Machine(encodes=("h264",)).install(monkeypatch)
    assert try_encoder("vaapi", "h264", cpu) is None
    assert "hevc_vaapi does not take" in try_encoder("vaapi", "hevc", cpu)


@pytest.mark.parametrize("codec", CODECS)
def test_ffmpeg_knows_the_settings(codec):
    if f"{codec}_vaapi" not in av.codecs_available:
        pytest.skip("this build of PyAV has no VAAPI")
    options = av.CodecContext.create(f"{codec}_vaapi", "w").supported_options
    known = {option.name: option for option in options.generic + options.private}
    for bitrate, live in (None, False), (10**6, True):
        chosen = EncodeOptions(codec=codec, bitrate=bitrate)
        for name, value in CodecSettings(chosen, 25, 1, live).vaapi().items():
            if value.isdigit():
                assert known[name].min <= int(value) <= known[name].max
            else:
                assert value in [choice.name for choice in known[name].choices]


@pytest.mark.gpu
@pytest.mark.parametrize("codec", CODECS)
def test_the_real_one(tmp_path, codec):
    need_library("vaapi")
    # Raises if VAAPI does not start. Below, a GPU may lack only the newer codecs.
    nodes.working_node(nodes.render_nodes())
    size = 640, 384
    video = on_vaapi(tmp_path / "a.mp4", codec=codec, size=size, keyframe_seconds=0.4)
    if video.software_reason and codec != "h264":
        video.close()
        pytest.skip(video.software_reason)
    write(video, steady(25), draw=lambda number: noise(number, size))
    video.finish(lambda: False)
    assert video.encoder == f"{codec}_vaapi", video.software_reason
    with av.open(video.path) as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx(steady(25))
    assert [number for number, frame in enumerate(frames) if frame.key_frame] == [0, 10, 20]
    for number, frame in enumerate(frames):
        assert abs(frame.to_ndarray(format="nv12") - noise(number, size).astype(int)).mean() < 10
