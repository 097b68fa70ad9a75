"""Depth: its summary and map, the depths of objects, and how they are written and drawn."""

import base64
import json

import cv2
import numpy as np
import pytest

import videoinfer as vi
from tests.support import networks, scenes, tasks
from tests.support.jobs import command, records
from tests.support.running import run_graph
from tests.support.tasks import run_task
from videoinfer import devices
from videoinfer.models.tasks.depth import depths_of
from videoinfer.overlay.regions import Regions
from videoinfer.results import encoder
from videoinfer.tools.verify import verify
from videoinfer.util.saved_state import restore_state, save_state


def slope(sides):
    """At each cell, 1 + x / 32 + y / 8 of its centre in the letterboxed frame of `run_task`."""
    y, x = np.indices(sides) + 0.5
    return 1 + x * 320 / sides[1] / 32 + (y * 192 / sides[0] - 16) / 8


def answer_for(depths, stream=None, **settings):
    output = np.asarray(depths, np.float32)[None]
    return run_task(stream, "depth", [output], **{"depth_kind": "metric"} | settings)[0]


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("shape", [(48, 80), (1, 48, 80), (48, 80, 1)])
def test_the_summary_leaves_out_padding_and_what_is_not_finite(stream, dtype, shape):
    depths = np.random.default_rng(0).normal([[[5]], [[-1]], [[0]]], 3, (3, 48, 80)).astype(dtype)
    depths[:, :4], depths[:, 44:], depths[:, 9, :3] = 99, -99, [np.nan, np.inf, -np.inf]
    depths[2] = np.nan
    *answers, empty = run_task(stream, "depth", [depths.reshape(3, *shape)], resize="letterbox")
    assert empty is None
    for answer, own in zip(answers, depths[:, 4:44], strict=False):
        expected = np.quantile(own[np.isfinite(own)].astype(float), [0, 0.5, 1], method="lower")
        assert [answer[key] for key in ("min", "median", "max")] == pytest.approx(expected, 1e-4)
        assert (answer["kind"], answer["map"].box) == ("unknown", (0, 0, 320, 160))
        np.testing.assert_array_equal(answer["map"].values, own)


@pytest.mark.parametrize(
    ("sides", "maps", "kept"),
    [
        ((192, 320), True, (160, 320)),
        ((192, 320), False, (80, 160)),
        ((240, 400), False, (66, 133)),
    ],
)
def test_the_map_lies_on_the_frame(stream, sides, maps, kept):
    depths = answer_for(slope(sides), stream, resize="letterbox", maps=maps)["map"]
    assert depths.values.shape == kept
    found, expected = depths.to_array(), slope((192, 320))[16:176]
    np.testing.assert_allclose(found[3:-3, 3:-3], expected[3:-3, 3:-3], atol=0.01)
    np.testing.assert_allclose(found, expected, atol=0.4)
    np.testing.assert_allclose(depths.at([[160, 40], [-1, 40]]), [11, np.nan], atol=0.2)


def test_what_a_centre_crop_leaves_out_has_no_depth():
    found = answer_for(np.ones(tasks.SIZE), resize="center_crop")["map"].to_array()
    assert (found[:, 28:292] == 1).all() and np.isnan(found[:, [25, 294]]).all()


def test_a_record_has_the_map_only_on_request():
    depths = slope(tasks.SIZE)
    depths[5, 5] = np.nan
    assert len(encoder.encode(answer_for(depths))) < 100
    written = json.loads(encoder.encode(answer_for(depths, maps=True)))["map"]
    levels = cv2.imdecode(np.frombuffer(base64.b64decode(written["png"]), "u1"), -1)
    found = np.where(levels, written["offset"] + levels * written["scale"], np.nan)
    np.testing.assert_allclose(found, depths, atol=3e-4)
    assert written["box"] == [0, 0, 320, 160]


def test_an_object_has_the_depth_of_its_middle_or_its_mask():
    depths, ring = np.full((160, 320), 9.0), np.zeros((160, 320), bool)
    depths[40:60, 40:60] = 2
    ring[30:70, 30:70] = depths[30:70, 30:70] == 9
    masks = np.array([None, scenes.mask_of(ring), None])
    found = scenes.objects([[30, 30, 70, 70]] * 2 + [[400, 0, 420, 9]], masks=masks)
    expected = [{"kind": "metric", "median": 2}, {"kind": "metric", "median": 9}, None]
    assert depths_of(found, answer_for(depths)) == expected


@pytest.fixture
def red_is_far(tmp_path):
    op = networks.Builder()
    depths = op("Conv", "images", op.constant(np.reshape([25.5, 0, 0], (1, 3, 1, 1))))
    settings = json.dumps({"task": "depth", "depth_kind": "metric", "std": 1})
    model = op.model(["batch", 3, 64, 64], [depths], {"videoinfer": settings})
    return networks.save(model, tmp_path / "depth.onnx")


def test_objects_are_measured_in_one_run_on_their_frame(
    each_device, red_is_far, shapes_model, videos
):
    seen = []

    def graph(stream):
        stream.infer(shapes_model).track().infer(red_is_far, every=2)
        stream.infer(red_is_far, name="scene", every=10)
        stream.rule(lambda frame: seen.append(frame.objects[0].attributes.get("depth")))

    results, summary = run_graph(graph, videos.folder / "a.mp4", **each_device)
    for result in results[4:]:
        medians = [answer["median"] for answer in result.objects.attributes["depth"]]
        assert medians == pytest.approx([22, 3], abs=0.5)
    assert seen[-1]["kind"] == "metric"
    assert results[0].attributes["scene"]["map"].to_array().shape[1] == results[0].width
    frames = len(results)
    assert summary["models"]["depth"]["images"] == -(-frames // 2) - (-frames // 10)


def test_a_lua_rule_reads_the_depths_of_predicted_objects(
    red_is_far, shapes_model, videos, tmp_path
):
    pq = pytest.importorskip("pyarrow.parquet")
    (tmp_path / "graph.lua").write_text(f"""
        function graph(stream)
          stream:infer([[{shapes_model}]], {{ every = 2 }}):track {{ predict = true }}
            :infer([[{red_is_far}]])
          stream:infer([[{red_is_far}]], {{ name = "scene" }}):rule(function(frame)
            for _, found in ipairs(frame.objects) do
              if found.attributes.depth.median > 10 then found:drop() end
            end
            frame:emit("scene", frame.attributes.scene)
          end)
        end""")
    arguments = "--graph", tmp_path / "graph.lua", "--device", "cpu", "--parquet"
    assert not command("run", videos.folder / "a.mp4", "--out", tmp_path, *arguments).exit_code
    record = records(tmp_path / "a.mp4.jsonl")[-1]
    [near], [event] = record["objects"], record["events"]
    assert near["predicted"] and near["attributes"]["depth"]["median"] == pytest.approx(3, abs=0.5)
    assert event | {"map": None} == record["attributes"]["scene"] | {"type": "scene"}
    row = pq.read_table(tmp_path / "a.mp4.parquet").to_pylist()[-1]
    assert json.loads(row["attributes"]) == near["attributes"]


def test_verify_compares_depths(each_device, red_is_far, videos):
    device, video = devices.open_device(each_device["device"]), videos.folder / "a.mp4"
    assert not verify(
        vi.model(red_is_far), video, device, each_device["engine"], frames=2
    ).differing


def test_several_maps_are_refused():
    with pytest.raises(vi.ModelError, match=r"one map .* \[batch, 2, 48, 80\]"):
        answer_for(np.ones((2, 48, 80)))


def scene_with(answer, **options):
    return scenes.only(scenes.result(attributes={"depth": answer}), masks=True, **options)


@pytest.mark.parametrize(("kind", "near"), [("metric", 0), ("relative", 0), ("inverse", -1)])
def test_what_is_near_is_drawn_red(stream, kind, near):
    scene = scene_with(answer_for(slope((24, 40)) + 2, depth_kind=kind))
    canvas = scenes.painted(scene, device=scenes.device_of(stream))
    np.testing.assert_array_equal(canvas, scenes.painted(scene))
    cb, cr = canvas[scenes.HEIGHT :].reshape(scenes.HEIGHT // 2, -1, 2).transpose(2, 0, 1)
    assert cr[near, near] > 140 > 128 > cb[near, near] and cb[~near, ~near] > 128

    restored = scenes.only(masks=True)
    restored.restore(restore_state(save_state(scene.to_data())))
    np.testing.assert_array_equal(scenes.painted(restored), canvas)


def test_a_mosaic_hides_the_depths_under_it(stream):
    scene = scene_with(answer_for(slope((24, 40)) + 2), pixelate=("face",))
    scene.pixelated = Regions([("face", [0, 0, 0.5, 1])])
    marked = scenes.marked(scenes.painted(scene, device=scenes.device_of(stream)))
    assert not marked[:, : scenes.WIDTH // 2].any() and marked[:, scenes.WIDTH // 2 :].any()


@pytest.mark.parametrize(
    ("kind", "text"), [("metric", "3.14 m"), ("inverse", "inverse depth 3.14")]
)
def test_only_metric_depth_is_shown_in_metres(kind, text):
    assert scene_with(answer_for(np.full((6, 10), np.pi), depth_kind=kind)).notes == {"depth": text}
