"""What `vi.run` takes, and what it says to calls that are meant for other libraries."""

import io
import re
import threading
from collections.abc import Generator

import numpy as np
import pytest
from PIL import Image

import videoinfer as vi
from tests.support.clips import Clip

CLIP = Clip(frames=3)
FRAMES = [CLIP.shown(number) for number in range(3)]
SCRIPT = """
function graph(stream)
  stream:infer(vi.model { file = "%s", labels = { stream.params.label } }):rule("note")
end
"""


@pytest.fixture
def path(tmp_path):
    return CLIP.write(tmp_path / "a.mp4")


def encoded(rgb):
    Image.fromarray(rgb).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def labels(results):
    return [result.objects.labels.tolist() for result in results]


def test_a_graph_in_each_form(path, shapes_model, tmp_path):
    def function(stream):
        stream.infer(vi.model(shapes_model, labels=[stream.params["label"]]))

    script = tmp_path / "graph.lua"
    script.write_text(SCRIPT.replace(':rule("note")', "") % shapes_model)
    for graph in (function, vi.Graph(function), script, str(script)):
        results = vi.run(path, graph=graph, params={"label": "patch"}, device="cpu")
        assert labels(results) == [["patch"]] * 3
    options = {"params": {"label": "patch"}, "out": tmp_path / "out", "device": "cpu"}
    list(vi.run(path, graph=function, video=True, **options))
    assert (tmp_path / "out/a.mp4.annotated.mp4").is_file()


def test_workers_get_a_script_with_its_plugin_and_report_progress(
    path, shapes_model, tmp_path, capsys
):
    (tmp_path / "graph.lua").write_text(SCRIPT % shapes_model)
    (tmp_path / "plugin.py").write_text("def note(frame):\n    frame.emit('noted')")
    graph = vi.Graph.from_lua(tmp_path / "graph.lua", plugins=[tmp_path / "plugin.py"])
    options = {"params": {"label": "patch"}, "device": "cpu", "progress": True}
    results = list(vi.run(path, graph=graph, workers=1, **options))
    assert labels(results) == [["patch"]] * 3
    assert [result.events[0]["type"] for result in results] == ["noted"] * 3
    assert "100% 3 frames" in capsys.readouterr().err


def test_progress_leaves_redirected_output_alone(path, shapes_model, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    for result in vi.run(path, model=shapes_model, device="cpu", progress=True):
        print(result.frame)
    printed = capsys.readouterr()
    assert printed.out == "0\n1\n2\n" and "100%" in printed.err and "3 frames" in printed.err


@pytest.mark.parametrize(
    ("source", "count"),
    [
        (lambda path: FRAMES[0], 1),
        (lambda path: Image.fromarray(FRAMES[0]), 1),
        (lambda path: bytearray(encoded(FRAMES[0])), 1),
        (lambda path: FRAMES, 3),
        (lambda path: np.stack(FRAMES), 3),
        (lambda path: enumerate(FRAMES), 3),
        (lambda path: path.parent.glob("*.mp4"), 3),
    ],
    ids=["array", "pillow", "bytearray", "list", "stack", "timed", "glob"],
)
def test_kinds_of_source(source, count, path, shapes_model):
    results = list(vi.run(source(path), model=shapes_model, device="cpu"))
    assert [(r.frame, len(r.objects)) for r in results] == [(n, 2) for n in range(count)]


def test_it_is_a_generator_that_starts_late(path, shapes_model):
    threads = threading.active_count()
    results = vi.run(path, model=shapes_model, device="cpu")
    assert isinstance(results, Generator) and threading.active_count() == threads
    with results:
        assert (next(results).frame, results.send(None).frame) == (0, 1)
    assert threading.active_count() == threads and list(results) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graph": print, "model": "a.onnx", "track": True}, "model, track cannot go with graph="),
        ({"graph": print, "model": "detr-resnet-50"}, "model cannot go with graph="),
        ({"graph": "a.onnx"}, "a graph is a vi.Graph, the path of a .lua file"),
        ({"model": "a.lua"}, "is given as graph="),
        ({"model": print}, "is given as graph="),
        ({"conf": 0.5}, "give confidence="),
        ({"nms_iou": 0.5}, "vi.model(file, nms_iou=...)"),
        ({"devise": "cpu"}, "did you mean 'device'?"),
        ({"out": "results"}, "Records go only to your loop"),
        ({"video": True}, "give the folder"),
        ({"out": "a", "video": "b"}, "one folder"),
        ({"params": {"a": [1]}}, "params are text"),
        ({"source": None}, "not NoneType"),
        ({"source": FRAMES, "workers": 1}, "takes no workers"),
        ({"source": np.zeros(1, np.uint8), "model": None, "images": True}, "got uint8 (1,)"),
        ({"graph": threading.Lock().acquire, "workers": 1}, "needs a copy of the graph"),
    ],
)
def test_a_call_that_cannot_work_says_why(options, message, videos):
    with pytest.raises(vi.SettingsError, match=re.escape(message)):
        next(vi.run(**{"source": videos.folder, "device": "cpu"} | options))
