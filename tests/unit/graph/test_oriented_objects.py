"""Oriented boxes and text in whole graphs. Bars of red, green and blue stand for characters."""

import json
import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.support import jobs, networks
from tests.support.clips import Clip
from tests.support.running import run_graph
from tests.support.scenes import extent, marked, objects, only, painted, result
from videoinfer.graph.ops.tiles import merge_tiles
from videoinfer.results import join_objects
from videoinfer.util.oriented import corners, enclosing
from videoinfer.util.saved_state import restore_state, save_state

ROOT = Path(__file__).parents[3]
WIDTH, HEIGHT = 640, 480
LONG = "".join(np.random.default_rng(0).choice([*"rgb"], 29))


def save(op, shape, output, path, **settings):
    model = op.model(["batch", 3, *shape], [output], {"videoinfer": json.dumps(settings)})
    return networks.save(model, path)


@pytest.fixture
def detector(tmp_path):
    """Marks the core of whatever is not black."""
    op = networks.Builder()
    brightest = op("ReduceMax", "images", axes=[1])
    darkest = op("Neg", op("MaxPool", op("Neg", brightest), kernel_shape=[5, 5], pads=[2] * 4))
    map = op("Sigmoid", op("Mul", op("Add", darkest, op.constant(0.6)), op.constant(40)))
    settings = {"task": "obb", "head": "dbnet", "size": 640, "fill": 0}
    return save(op, ("height", "width"), map, tmp_path / "det.onnx", **settings)


@pytest.fixture
def recogniser(tmp_path):
    """Has a step for each 2 of its 96 columns, with the colour in the middle of those."""
    op = networks.Builder()
    middle = op("Slice", "images", op.integers(7), op.integers(9), op.integers(2))
    steps = op("AveragePool", middle, kernel_shape=[2, 2], strides=[2, 2])
    mix = np.vstack([np.zeros(3), 15 * np.eye(3)[::-1] - 5]).reshape(4, 3, 1, 1)
    logits = op("Conv", steps, op.constant(mix), op.constant([8, 0, 0, 0]))
    output = op("Transpose", op("Squeeze", logits, op.integers(2)), perm=[0, 2, 1])
    settings = {"task": "text", "names": [*"rgb"], "size": [16, 96]}
    return save(op, (16, "width"), output, tmp_path / "rec.onnx", **settings)


def picture(*lines):
    """Each line is a text, its centre and its angle, on a grey plate."""
    bgr = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for text, centre, degrees in lines:
        angle = np.radians(degrees)
        along = np.array([np.cos(angle), np.sin(angle)])
        bars = [(centre, 16 * len(text) + 12, (128, 128, 128))]
        for place, character in enumerate(text):
            colour = tuple(255 * (character == own) for own in "bgr")
            bars.append((centre + along * 16 * (place - (len(text) - 1) / 2), 7, colour))
        for middle, width, colour in bars:
            points = corners(np.array([[*middle, width, 14, angle]])) - 0.5
            cv2.fillPoly(bgr, np.rint(points * 16).astype("i4"), colour, shift=4)
    return bgr


def saved(tmp_path, *lines):
    cv2.imwrite(tmp_path / "signs.png", picture(*lines))
    return tmp_path / "signs.png"


def texts(found):
    return [answer and answer["text"] for answer in found.attributes["rec"]]


def test_a_cascade_reads_slanted_long_and_vertical_lines(
    each_device, detector, recogniser, tmp_path
):
    lines = [(LONG, (300, 90), 12), ("rrgb", (90, 250), -35), ("gbbr", (300, 330), 62)]
    lines += [("bggrb", (450, 330), -65), ("rbg", (580, 330), 90)]
    [record], _ = run_graph(
        lambda s: s.infer(detector).infer(recogniser), saved(tmp_path, *lines), **each_device
    )
    found = record.objects[np.argsort(record.objects.obb[:, 0] + record.objects.obb[:, 1] * 9)]
    # Bars read as well upside down, so nothing tells the direction of a steep line of them.
    for read, (text, _, degrees) in zip(texts(found), lines, strict=True):
        assert read == text or (abs(degrees) > 45 and read == text[::-1])
    np.testing.assert_allclose(found.obb[:, :2], [centre for _, centre, _ in lines], atol=1)
    np.testing.assert_allclose(np.degrees(found.obb[:, 4]), [line[2] for line in lines], atol=2)


def test_a_doubtful_line_is_read_upside_down_and_must_then_be_much_surer(
    each_device, detector, tmp_path
):
    """This recogniser reads only the first bar. It is surer of green than red, and most of blue."""
    op = networks.Builder()
    start = op("Slice", "images", op.integers(7, 0), op.integers(9, 20), op.integers(2, 3))
    brightest = op("Relu", op("MaxPool", start, kernel_shape=[2, 4], strides=[2, 4]))
    odds = np.log([p / (1 - p) for p in (0.7, 0.75, 0.99)])
    levels = op("Floor", op("Add", brightest, op.constant(0.4)))
    mix = np.vstack([np.zeros(3), np.diag(odds + 20)[:, ::-1]]).reshape(4, 3, 1, 1)
    logits = op("Conv", levels, op.constant(mix), op.constant([0, -20, -20, -20]))
    output = op("Transpose", op("Squeeze", logits, op.integers(2)), perm=[0, 2, 1])
    settings = {"task": "text", "names": [*"rgb"], "size": [16, 96]}
    recogniser = save(op, (16, 96), output, tmp_path / "rec.onnx", **settings)
    lines = [(text, (320, 100 * n + 60), 10) for n, text in enumerate(["rrb", "rrg", "bbr", "ggr"])]
    [record], _ = run_graph(
        lambda s: s.infer(detector).infer(recogniser), saved(tmp_path, *lines), **each_device
    )
    assert texts(record.objects[np.argsort(record.objects.obb[:, 1])]) == [*"brbg"]


def test_the_recogniser_reads_plain_boxes_regions_and_frames(each_device, recogniser, tmp_path):
    image = saved(tmp_path, (LONG, (320, 120), 0), ("ggr", (320, 360), 0))
    boxes = [[7, 15, 57, 17, 0.9, 0], [28, 47, 36, 49, 0.8, 0], [2, 30, 9, 33, 0.7, 0]]
    plates = networks.save(networks.box_lister(boxes), tmp_path / "plates.onnx")

    def graph(stream):
        stream.infer(plates).infer(recogniser)
        stream.region(box=[0, 112 / HEIGHT, 1, 128 / HEIGHT]).infer(recogniser, name="ticker")
        stream.infer(recogniser, name="whole")

    [record], _ = run_graph(graph, image, **each_device)
    assert texts(record.objects) == [LONG, "ggr", None]
    assert record.attributes == {"ticker": {"text": LONG, "score": pytest.approx(1, abs=0.05)}}


def test_a_classifier_gets_the_crop_along_the_box(detector, tmp_path):
    embedder = networks.save(networks.texture_embedder(), tmp_path / "look.onnx")
    image = saved(tmp_path, ("rgb", (100, 100), 0), ("rgb", (300, 300), 35))
    [record], _ = run_graph(lambda s: s.infer(detector).infer(embedder), image)
    level, slanted = (answer["embedding"] for answer in record.objects.attributes["look"])
    assert level @ slanted > 0.9


def test_tiles_give_one_whole_line(detector, recogniser, tmp_path):
    lines = (LONG, (320, 200), 25), (LONG[::-1], (320, 236), 25)
    [record], _ = run_graph(
        lambda s: s.tiles().infer(detector).infer(recogniser), saved(tmp_path, *lines)
    )
    found = record.objects[np.argsort(record.objects.obb[:, 1])]
    assert texts(found) == [LONG, LONG[::-1]]
    np.testing.assert_allclose(found.xyxy, enclosing(found.obb), atol=1e-3)


@dataclass(frozen=True)
class MovingSign(Clip):
    def shown(self, index):
        return picture(("rgbbg", (200 + 3 * index, 240), 25))[..., ::-1]


def test_a_video_that_is_stored_turned_is_read_upright(each_device, detector, recogniser, tmp_path):
    clip = MovingSign((WIDTH, HEIGHT), 1, rotation=90, mirrored=True, pixel_aspect=2)
    [record], _ = run_graph(
        lambda s: s.infer(detector).infer(recogniser), clip.write(tmp_path / "a.mp4"), **each_device
    )
    assert texts(record.objects) == ["rgbbg"]
    np.testing.assert_allclose(record.objects.obb[0, :2], [200, 240], atol=1.5)
    assert np.degrees(record.objects.obb[0, 4]) == pytest.approx(25, abs=2)


def test_predictions_keep_the_oriented_box_and_rules_see_it(detector, recogniser, tmp_path):
    video = MovingSign((WIDTH, HEIGHT), 24).write(tmp_path / "a.mp4")
    (tmp_path / "signs.lua").write_text(
        """local det, rec = vi.model { file = "det.onnx" }, vi.model { file = "rec.onnx" }
        function graph(stream)
          local signs = stream:infer(det, { every = 3 }):track { predict = true }
          signs:infer(rec, { keep = "vote" }):rule(function(frame)
            for _, sign in ipairs(frame.objects) do
              frame:emit("sign", { angle = sign.obb[5], text = sign.attributes.rec.text })
            end
          end)
        end"""
    )
    out = tmp_path / "out"
    run = jobs.command("run", video, "--graph", tmp_path / "signs.lua", "--out", out)
    assert run.exit_code == 0, run.output
    for record in jobs.records(out / "a.mp4.jsonl")[12:]:
        [sign], [event] = record["objects"], record["events"]
        assert sign.get("predicted", False) == (record["frame"] % 3 > 0)
        np.testing.assert_allclose(sign["obb"][:2], [200 + 3 * record["frame"], 240], atol=2.5)
        np.testing.assert_allclose(sign["box"], enclosing(np.array(sign["obb"])), atol=0.2)
        assert event == {"type": "sign", "angle": sign["obb"][4], "text": "rgbbg"}
        assert np.degrees(event["angle"]) == pytest.approx(25, abs=2)


def test_the_guide_and_its_example_read_a_sign(detector, recogniser, tmp_path, capsys):
    video = MovingSign((WIDTH, HEIGHT), 6).write(tmp_path / "a.mp4")
    runpy.run_path(ROOT / "examples/read_text.py")["main"](detector, recogniser, video)
    assert capsys.readouterr().out == "0 rgbbg\n"
    script = re.findall(r"```lua\n(.*?)```", (ROOT / "docs/guides/text.md").read_text(), re.S)[0]
    (tmp_path / "signs.lua").write_text(script)
    run = jobs.command("run", video, "--graph", tmp_path / "signs.lua", "--out", tmp_path / "out")
    assert run.exit_code == 0, run.output
    [sign] = jobs.records(tmp_path / "out/a.mp4.jsonl")[0]["objects"]
    assert sign["attributes"]["rec"]["text"] == "rgbbg"


def oriented(*obb, **fields):
    obb = np.array(obb, np.float32)
    return objects(enclosing(obb), obb=obb, **fields)


def test_tiles_keep_slanted_neighbours_apart_and_join_classes_on_request():
    tiles, frames = np.array([[0, 0, 400, 300], [200, 0, 600, 300]], "f4"), np.zeros(2, int)
    ship, beside = (300, 150, 120, 10, 0.8), (309, 141, 120, 10, 0.8)

    def count(other, class_id=0, **options):
        both = join_objects([oriented(ship), oriented(other)])
        both.class_id[1] = class_id
        return len(merge_tiles(both, np.ones(2, int), tiles, frames, 0.45, **options)[0])

    assert (count(ship), count(beside)) == (1, 2)
    assert (count(ship, 1), count(ship, 1, agnostic=True)) == (2, 1)


def test_a_drawn_box_is_the_oriented_one_and_survives_a_resume():
    box = oriented((100, 60, 100, 20, np.pi / 6))
    scene = only(result(join_objects([box, objects([[2, 2, 20, 20]])])), boxes=True)
    pixels = marked(painted(scene))
    assert pixels[2, 10] and not pixels[28, 140] and not pixels[60, 100]
    assert all(pixels[int(y), int(x)] for x, y in corners(box.obb)[0])
    pixels[:24, :24] = False
    np.testing.assert_allclose(extent(pixels), box.xyxy[0], atol=2.5)
    resumed = only(boxes=True)
    resumed.restore(restore_state(save_state(scene.to_data())))
    np.testing.assert_array_equal(painted(resumed), painted(scene))
