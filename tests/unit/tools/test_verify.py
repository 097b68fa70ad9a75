"""`videoinfer verify`: healthy runs agree, and a fault is laid at the stage that has it."""

import json
import re
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import videoinfer as vi
from tests.conftest import _backend
from tests.fakes.emulated_gpu import EmulatedStream
from tests.support import networks
from tests.support.clips import Clip
from tests.support.made_up import EXPORTS, TASKS_OF_HEADS, made_up
from videoinfer import devices, engines
from videoinfer.cli import app
from videoinfer.engines.onnxruntime import OnnxRuntimeEngine
from videoinfer.media.decode.video_reader import VideoReader
from videoinfer.tools.verify import verify


@pytest.fixture
def emulated(monkeypatch):
    return _backend("emulated-onnxruntime", monkeypatch)


@pytest.fixture
def clip(videos):
    return videos.folder / "a.mp4"


def command(model, video, *flags, device="cpu", engine="auto"):
    arguments = ["verify", model, video, "--device", device, "--engine", engine, *flags]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def compare(spec, video, backend, frames=6):
    device = devices.open_device(backend["device"])
    return verify(vi.model(spec), video, device, backend["engine"], frames=frames)


def differing(*arguments):
    return [stage.name for stage in compare(*arguments).differing]


@pytest.fixture
def model_for(tmp_path):
    return lambda task: networks.save(made_up(task), tmp_path / f"{task}.onnx")


@pytest.fixture
def spoil_engine(monkeypatch):
    def install(fault):
        class Faulty(OnnxRuntimeEngine):
            name = "torch"

            def run(self, images, outputs, stream):
                super().run(images, outputs, stream)
                outputs[0].array[...] = fault(outputs[0].array)

        monkeypatch.setattr(engines, "engine_candidates", lambda *_: ["torch"])
        monkeypatch.setattr(engines, "create_engine", lambda _, *arguments: Faulty(*arguments))

    return install


@pytest.fixture
def spoil_kernel(monkeypatch):
    """Changes one argument of a kernel of the emulated GPU, after it has run."""

    def install(function, position, fault):
        launch = EmulatedStream.launch

        def faulty(self, kernel, grid, block, *arguments):
            launch(self, kernel, grid, block, *arguments)
            if kernel.function == function:
                arguments[position].array[...] = fault(arguments[position].array)

        monkeypatch.setattr(EmulatedStream, "launch", faulty)

    return install


@pytest.mark.parametrize(
    "task",
    [
        *"detect pose segment semantic classify embed raw obb text depth".split(),
        *TASKS_OF_HEADS,
        *EXPORTS,
    ],
)
def test_every_task_agrees(each_device, model_for, clip, task):
    engine = "torch" if each_device["device"] == "cpu" else each_device["engine"]
    report = compare(model_for(task), clip, each_device | {"engine": engine}, frames=2)
    assert not report.differing and re.match(r"([1-9]\d*) of \1 ", report.stages[-1].measure)


@pytest.mark.parametrize(
    "fault", [lambda x: x[:, ::-1], lambda x: np.roll(x, 1, axis=3), lambda x: x + 0.5 / 255]
)
def test_a_fault_in_preprocessing(emulated, spoil_kernel, shapes_model, clip, fault):
    spoil_kernel("preprocess", 1, fault)
    result = command(shapes_model, clip, "--frames", 2, **emulated)
    assert result.exit_code == 1
    assert "first differ at the input tensor, in the preprocessing" in result.output
    assert re.search(r"engine .* agrees .*\n +postprocessing .* agrees", result.output)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_decoder_that_loses_a_frame(emulated, monkeypatch, shapes_model, clip, lost):
    def reader(path, options):
        opened = VideoReader(path)
        if options.hardware:
            opened.decoder = "nvdec"
            for _ in range(lost):
                opened.read()
        return opened

    monkeypatch.setattr("videoinfer.tools.verify.VideoReader", reader)
    decoder, *others, _ = compare(shapes_model, clip, emulated).stages
    assert decoder.agrees is (not lost) and all(stage.agrees for stage in others)


def field(index, change):
    """Adds to one field of every anchor."""
    return lambda output: output + change * (np.arange(output.shape[1]) == index)[:, None]


def only_the_first_row(output):
    return output * (np.arange(len(output)) == 0)[:, None, None]


@pytest.mark.parametrize(
    ("task", "fault"),
    [
        ("detect", np.zeros_like),
        ("detect", lambda output: np.where(output == output.max(), np.nan, output)),
        ("detect", field(0, 3)),
        ("detect", field(4, -0.1)),
        ("detect", lambda output: output[:, [0, 1, 2, 3, 5, 4]]),
        ("detect", only_the_first_row),
        ("pose", field(6, 3)),
        ("segment", field(6, -1)),
        ("obb", field(6, 1)),
        ("dbnet", lambda output: np.roll(output, 5, axis=2)),
        ("text", lambda output: output[..., [0, 2, 1]]),
        ("depth", lambda output: output * 1.3),
        ("heatmap", lambda output: np.roll(output, 2, axis=2)),
        ("sigmoid_detr", lambda output: output - 1),
        ("semantic", lambda output: output[:, ::-1]),
        ("classify", lambda output: output[:, ::-1]),
        ("embed", lambda output: output + 0.2),
        ("raw", lambda output: output * 1.2),
    ],
)
def test_a_fault_in_the_engine(emulated, spoil_engine, model_for, clip, task, fault):
    spoil_engine(fault)
    assert differing(model_for(task), clip, emulated) == ["engine", "end to end"]


def test_noise_and_another_order_are_no_fault(emulated, spoil_engine, tmp_path, clip):
    boxes = np.zeros((84, 6))
    boxes[:3] = [[20, 20, 20, 20, 0.8, 0], [23, 20, 20, 20, 0.799, 0], [50, 40, 9, 9, 0.251, 0]]
    model = networks.answering([boxes.T], metadata={"names": "['a', 'b']"})
    noise = np.zeros((6, 84))
    noise[4, :3] = -0.002, 0.002, -0.002
    spoil_engine(lambda output: (output + noise)[..., ::-1])
    report = compare(networks.save(model, tmp_path / "m.onnx"), clip, emulated, frames=1)
    assert not report.differing and "2 more nearly" in report.stages[-1].measure


@pytest.mark.parametrize(
    ("task", "function", "position", "fault"),
    [
        ("detect", "select_objects", -1, lambda table: table + np.eye(7)[3] / 2),
        ("detect", "select_objects", -1, lambda table: table - np.eye(301, 7) * np.eye(7)[0]),
        ("pose", "gather_keypoints", -1, lambda points: points + np.eye(3)[0]),
        ("segment", "trace_masks", -2, lambda toggles: toggles + 1),
        ("semantic", "label_pixels", 8, lambda counts: counts + np.array([9, 0, 0, 0])),
        ("classify", "top_classes", -1, lambda top: top * np.array([0.99, 1])),
        ("classify", "top_classes", -1, lambda top: top + np.array([0, 1])),
        ("embed", "normalize_vectors", -1, lambda vectors: vectors * 1.01),
    ],
)
def test_a_fault_in_postprocessing(
    emulated, spoil_kernel, model_for, clip, task, function, position, fault
):
    spoil_kernel(function, position, fault)
    assert set(differing(model_for(task), clip, emulated)) - {"end to end"} == {"postprocessing"}


def test_the_preprocessing_is_spelled_out(colour_model, tmp_path):
    video = Clip(size=(240, 320), rotation=-90, standard="bt601", full_range=True, pixel_aspect=2)
    model = shutil.copy(colour_model, tmp_path / "m.onnx")
    settings = {"resize": "center_crop", "interpolation": "pillow_bicubic", "channels": "bgr"}
    settings |= {"scale": 1, "mean": [104, 117, 123], "std": [57, 58, 59.5]}
    (tmp_path / "m.json").write_text(json.dumps(settings))
    output = re.sub(" +", " ", command(model, video.write(tmp_path / "v.mp4")).output)
    for line in [
        "colour YUV to RGB by bt601, full range, 8 bits",
        "orientation 240x320, turned a quarter clockwise (stored as 160x240, with pixels 2 times",
        "size 16 wide, 16 high",
        "resize center_crop: to 16x21, and cut from x 0, y 2",
        "interpolation pillow_bicubic",
        "channels bgr\n scale 1\n mean 104, 117, 123\n std 57, 58, 59.5\n",
    ]:
        assert line in output


def test_a_short_video_gives_the_frames_that_it_has(shapes_model, clip):
    assert "2 (0, 25)" in command(shapes_model, clip, "--every", 25).output


def test_bad_input_gets_one_message(shapes_model, clip, tmp_path):
    (tmp_path / "m.engine").write_bytes(b"built")
    (tmp_path / "notes.mp4").write_text("no video")
    for model, video, options, message in [
        (tmp_path / "m.engine", clip, {}, "m.engine: a built engine has no ONNX graph"),
        (tmp_path / "absent.onnx", clip, {}, "absent.onnx: no such file"),
        (clip, shapes_model, {}, "shapes.onnx: it "),
        (shapes_model, tmp_path / "notes.mp4", {}, "notes.mp4: it "),
        (shapes_model, tmp_path, {}, "not a regular file"),
        (shapes_model, "rtsp://admin:secret@127.0.0.1/1", {}, "give a file"),
        (shapes_model, clip, {"engine": "trt"}, "engine 'trt' is not one of"),
        (shapes_model, clip, {"device": "gpu"}, "device 'gpu' is not one of"),
    ]:
        result = command(model, video, **options)
        assert result.exit_code == 2 and result.output.count("\n") == 1, result.output
        assert message in result.output and "secret" not in result.output
