"""Models whose files are called alike."""

import shutil

import cv2
import pytest

import videoinfer as vi
from tests.support.clips import Clip
from tests.support.jobs import command, records, store_as_format_1, summary
from tests.support.serving import Server


@pytest.fixture
def site(tmp_path, shapes_model):
    for run in ("train", "train2", "train3"):
        (tmp_path / run / "weights").mkdir(parents=True)
        shutil.copy(shapes_model, tmp_path / run / "weights/best.onnx")
        Clip(frames=2).write(tmp_path / "in" / f"{run}.mp4")
    return tmp_path


def write_script(site, *runs, confidence=0.3):
    model = 'vi.model { file = %s .. "/weights/best.onnx", size = 96, confidence = %s }'
    nodes = " ".join(f"stream:infer({model % (run, confidence)})" for run in runs)
    (site / "graph.lua").write_text(f"function graph(stream) {nodes} end")
    return "--graph", site / "graph.lua", "--device", "cpu"


@pytest.mark.parametrize("workers", [[], ["--workers", 3]])
def test_each_source_s_own_best_has_its_folder_s_name(site, workers):
    flags = write_script(site, "stream.name:sub(1, -5)")
    assert command("run", site / "in", "--out", site / "out", *flags, *workers).exit_code == 0
    for run in ("train", "train2", "train3"):
        assert records(site / f"out/{run}.mp4.jsonl")[0]["objects"][0]["model"] == f"{run}-best"
    assert summary(site / "out")["models"].keys() == {"train-best", "train2-best", "train3-best"}


@pytest.mark.parametrize(("format", "names"), [(1, {"best"}), (2, {"train-best", "train2-best"})])
def test_a_job_keeps_the_names_that_it_began_with(site, format, names):
    flags = "--out", site / "out", *write_script(site, '"train"', '"train2"')
    command("run", site / "in/train.mp4", *flags)
    if format == 1:
        store_as_format_1(site / "out", {})
    assert command("run", site / "in", *flags).exit_code == 0
    [first, _] = records(site / "out/train2.mp4.jsonl")
    assert {found["model"] for found in first["objects"]} == names


def test_given_names_stand_and_one_file_has_one_name(site):
    def graph(stream):
        stream.infer(vi.model(site / "train/weights/best.onnx", size=96, labels=["patch"]))
        stream.infer(vi.model(site / "train/weights/best.onnx", size=96, labels=["rectangle"]))
        stream.infer(vi.model(site / "train2/weights/best.onnx", size=96, name="mine"))
        stream.infer(vi.model(site / "train3/weights/best.onnx", size=96))

    (site / "train3/weights/best.json").write_text('{"name": "beside"}')
    with vi.Pipeline(vi.Graph(graph), device="cpu") as pipeline:
        pipeline.add_source(site / "in/train.mp4")
        assert set(next(iter(pipeline)).objects.models) == {"best", "mine", "beside"}


def test_names_in_routes_and_metrics_through_reloads(site):
    def series():
        return {key[1]: n for key, n in server.metrics().items() if key[0] == "model_images_total"}

    def reload(*runs, **settings):
        write_script(site, *runs, **settings)
        server.http.post("/graph/reload").raise_for_status()

    with Server(site, *write_script(site, '"train"')) as server:
        image = cv2.imencode(".png", Clip().shown(0)[..., ::-1])[1].tobytes()
        server.http.post("/models/best/infer", content=image).raise_for_status()
        reload('"train2"', confidence=0.4)
        assert series() == {"best": 0}
        reload('"train"', '"train2"', '"train3"')
        assert series() == {"best": 0, "train-best": 0, "train3-best": 0}
        answer = server.http.post("/models/train3-best/infer", content=image).json()
        assert {found["model"] for found in answer["objects"]} == {"train3-best"}
        reload('"train3"', confidence=0.5)
        assert series().keys() == {"train3-best"}
