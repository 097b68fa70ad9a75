"""The pictures that the server makes, on each device. Nothing here needs the server extra."""

import contextlib
import json

import cv2
import numpy as np
import pytest

from tests.support import scenes
from tests.support.clips import COLOURS, Clip
from tests.support.waiting import wait_for
from videoinfer import model
from videoinfer.config import RunConfig
from videoinfer.devices import open_device
from videoinfer.devices.base import CopyCounter
from videoinfer.frames import rgb_picture
from videoinfer.graph.builder import one_model_graph
from videoinfer.models.converter import FrameConverter
from videoinfer.runtime.core import PipelineCore
from videoinfer.server.snapshots import SnapshotCache, _without_hidden_attributes, offered_width
from videoinfer.sinks.jsonl import encode_result
from videoinfer.sources.spec import SourceSpec


def decoded(jpeg):
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB).astype(int)


@contextlib.contextmanager
def playing(path, shapes_model, each_device):
    """Gives the source, the snapshots, and a function that moves the pipeline on."""
    device = open_device(each_device["device"])
    graph = one_model_graph(model(shapes_model, size=320), every=1, track=False)
    core = PipelineCore(graph, RunConfig(engine=each_device["engine"]), device)
    results = core.consume([], yields=True)

    def consume():
        next(results, None)

    with contextlib.closing(core), contextlib.closing(SnapshotCache(device)) as snapshots:
        core.add([SourceSpec("a", path, pace="loop")])
        yield core.sources["a"], snapshots, consume


@pytest.mark.parametrize(
    ("clip", "size"),
    [
        (Clip(size=(1040, 480), frames=8), (320, 148)),
        (Clip(size=(480, 640), frames=8, rotation=90, standard="bt601"), (320, 427)),
        (Clip(frames=8, mirrored=True, full_range=True, pixel_aspect=2), (320, 240)),
    ],
)
def test_upright_in_colour_and_with_its_own_record(clip, size, tmp_path, shapes_model, each_device):
    with playing(clip.write(tmp_path / "a.mp4"), shapes_model, each_device) as parts:
        run, snapshots, consume = parts
        shot = wait_for(lambda: consume() or snapshots.ask(run, 320).shot)
        assert snapshots.last(run, 1280).number >= shot.number
    rgb, index = decoded(shot.jpeg), json.loads(shot.record)["frame"] % clip.frames
    assert rgb.shape == (size[1], size[0], 3)
    for label, box in clip.boxes(index).items():
        expected = np.multiply(box, size[0] / clip.size[0])
        rows, columns = np.nonzero(np.abs(rgb - COLOURS[label]).max(axis=2) < 45)
        found = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(found, expected, atol=2.5)
        np.testing.assert_allclose(np.median(rgb[rows, columns], axis=0), COLOURS[label], atol=5)


def test_only_the_small_picture_leaves_the_device(each_device):
    copies = CopyCounter()
    device = open_device(each_device["device"], copies)
    renderer = FrameConverter(device)
    with device.activate():
        wide = device.adopt(rgb_picture(np.full((720, 1280, 3), (200, 90, 20), np.uint8)))
        tall = device.adopt(rgb_picture(np.zeros((2000, 3, 3), np.uint8)))
        copies.require_zero_copy = True
        small = decoded(renderer.jpeg(wide, 320))
        downloaded = copies.totals()["results_to_host"]["bytes"]
        assert decoded(renderer.jpeg(wide, 1920)).shape == (720, 1280, 3)
        assert decoded(renderer.jpeg(tall, 320)).shape == (640, 1, 3)
    assert small.shape == (180, 320, 3) and np.abs(small - (200, 90, 20)).max() <= 2
    assert downloaded == (0 if device.name == "cpu" else 4 * small.size)


def test_viewers_share_a_picture_and_a_failure_stops_nothing(tmp_path, shapes_model, monkeypatch):
    calls, jpeg = [], FrameConverter.jpeg

    def failing_once(*arguments):
        calls.append(None)
        if len(calls) == 1:
            raise MemoryError("no room")
        return jpeg(*arguments)

    monkeypatch.setattr(FrameConverter, "jpeg", failing_once)
    cpu = {"device": "cpu", "engine": "onnxruntime"}
    with playing(Clip().write(tmp_path / "a.mp4"), shapes_model, cpu) as (run, snapshots, consume):
        slot = snapshots.ask(run, 320)
        wait_for(lambda: consume() or not slot.pending)
        assert "no room" in slot.error and not slot.shot
        monkeypatch.setattr("videoinfer.server.snapshots.FRESH_SECONDS", 600)
        wait_for(lambda: consume() or snapshots.ask(run, 320).shot)
        assert {snapshots.ask(run, 320).shot for _ in range(100)} == {slot.shot}
        assert len(calls) == 2 and not slot.pending and not slot.error


def test_widths():
    assert [offered_width(wanted) for wanted in (1, 320, 321, 10**6)] == [320, 320, 640, 1920]


@pytest.mark.parametrize(("key", "is_shown"), [("text", False), ("label", True)])
def test_the_page_gets_no_text_that_may_lie_under_a_mosaic(key, is_shown):
    answers = {"read": np.array([{key: "AB 12"}])}
    found = scenes.objects([20, 20, 100, 60], label="sign", attributes=answers)
    result = scenes.result(found, attributes={"read": {key: "AB 12"}})
    shown = _without_hidden_attributes(result, ["plate"], [(0, 0, 60 / result.width, 1)])
    assert encode_result(shown).count(b"AB 12") == 2 * is_shown
