"""Scripts on the command line: `run --graph`, `check`, and the fields that graphs add."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from pycocotools import mask as coco

from tests.conftest import ROOT
from tests.support import networks
from tests.support.jobs import command

SCRIPT = """
local shapes = vi.model { file = "shapes.onnx" }
local colour = vi.model { file = "colour.onnx" }
local words = vi.model { file = "colour.onnx", name = "words", head = "Spelling" }

function graph(stream)
  local tracked = stream:infer(shapes, { every = 2 }):track { predict = true }
  local patches = tracked:where { label = "patch" }
  patches:infer(colour, { every = 15, keep = "vote" })
  patches:infer(words):infer(vi.model { file = "pose.onnx" })
  if stream.name:match "^gate" then
    stream:region { box = { 0, 0, 0.5, 0.5 } }:infer(vi.model { file = "masks.onnx" })
    stream:infer(vi.model { file = "ground.onnx", task = "semantic", names = { "ground" } })
  end
  stream:rule(function(frame)
    if frame.frame == 5 then error("no fives") end
    frame:emit("count", { objects = #frame.objects })
  end):rule("stamp")
end
"""
PLUGIN = """
import videoinfer as vi

class Spelling(vi.Head):
    def decode(self, outputs):
        return {"text": self.names[outputs[0].argmax()].upper()}

def stamp(frame):
    frame.tag("stamp", frame.source)
"""


@pytest.fixture
def script(tmp_path, shapes_model, colour_model):
    for model in (shapes_model, colour_model):
        shutil.copy(model, tmp_path)
    listed = {"end2end": "True", "names": "['thing']"}
    models = {
        "pose": networks.answering(
            [[[8, 8, 56, 56, 0.9, 0, 32, 32, 0.5]]],
            metadata=listed | {"task": "pose", "kpt_shape": "[1, 3]"},
        ),
        "masks": networks.answering(
            [[[16, 16, 48, 48, 0.9, 0, 1]], np.ones((1, 16, 16))],
            metadata=listed | {"task": "segment"},
        ),
        "ground": networks.answering([np.tri(8)[None]]),
    }
    for name, model in models.items():
        networks.save(model, tmp_path / f"{name}.onnx")
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "graph.lua").write_text(SCRIPT, "utf-8-sig", newline="\r\n")
    return [tmp_path / "graph.lua", "--plugin", tmp_path / "plugin.py"]


def test_a_script_with_every_field(each_device, script, videos, tmp_path):
    flags = [f"--{key}={value}" for key, value in each_device.items()]
    outcome = command("run", videos.folder, "--out", tmp_path / "out", *flags, "--graph", *script)
    assert outcome.exit_code == 1 and "frame 5: graph.lua:16: no fives" in outcome.stderr

    lines = [
        json.loads(line) for line in (tmp_path / "out/gate/b.mp4.jsonl").read_bytes().splitlines()
    ]
    assert (lines[5]["objects"], lines[5]["error"]) == ([], "graph.lua:16: no fives")
    rectangle, patch, pose, masked = lines[3]["objects"]
    assert (rectangle["track_id"], rectangle["predicted"], "attributes" in rectangle) == (
        0,
        True,
        False,
    )
    assert "predicted" not in lines[4]["objects"][0]
    assert patch["attributes"] == {
        "colour": {"label": "green", "score": pytest.approx(0.8, abs=0.1)},
        "words": {"text": "GREEN"},
    }
    centre = np.reshape(patch["box"], (2, 2)).mean(axis=0)
    assert (pose["id"], pose["parent"], "track_id" in pose) == (2, 1, False)
    assert pose["keypoints"] == [pytest.approx([*centre, 0.5], abs=1)]
    assert coco.toBbox(masked["mask"]).tolist() == [60, 8, 120, 120] and "keypoints" not in masked
    assert lines[3]["segmentation"] == {"ground": {"shares": {"ground": 0.5625}}}
    assert lines[3]["events"] == [{"type": "count", "objects": 4}]
    assert lines[3]["attributes"] == {"stamp": {"label": "gate/b.mp4", "score": 1.0}}
    assert b"segmentation" not in (tmp_path / "out/a.mp4.jsonl").read_bytes()


def test_check_prints_the_tree(script):
    outcome = command("check", *script, "--stream", "gate")
    assert outcome.exit_code == 0
    assert outcome.stdout.splitlines()[:4] == [
        "gate",
        "├── infer shapes (detect, 320x320) every=2  graph.lua:7",
        "│   └── track predict=true  graph.lua:7",
        '│       └── where label=["patch"]  graph.lua:8',
    ]


def test_a_name_that_the_terminal_cannot_show_is_escaped(script):
    arguments = [sys.executable, "-m", "videoinfer", "check", *script, "--stream", "café"]
    shown = subprocess.check_output(arguments, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert shown.startswith(rb"caf\xe9")


def test_check_takes_params(script):
    script[0].write_text(SCRIPT.replace("every = 2", "every = tonumber(stream.params.every)"))
    outcome = command("check", *script, "--param", "every=7", "--param", "note=a=b")
    assert outcome.exit_code == 0 and "every=7" in outcome.stdout
    for flags, cause in [(["every"], "KEY=VALUE"), (["a=1", "--param", "a=2"], "twice")]:
        outcome = command("check", *script, "--param", *flags)
        assert outcome.exit_code == 2 and cause in outcome.stderr


def test_check_finds_what_only_the_models_can_tell(script):
    script[0].write_text(SCRIPT.replace('"patch"', '"pach"'))
    outcome = command("check", *script)
    assert outcome.exit_code == 2
    assert "graph.lua:8: unknown label 'pach'; did you mean 'patch'?" in outcome.stderr


def test_flags_that_a_script_would_ignore_are_refused(script, videos, tmp_path):
    outcome = command(
        "run", videos.folder, "--out", tmp_path / "out", "--track", "--graph", *script
    )
    assert outcome.exit_code == 2 and "--track cannot go with --graph" in outcome.stderr


def test_track_flag(shapes_model, videos, tmp_path):
    command(
        "run",
        videos.folder / "a.mp4",
        "--out",
        tmp_path,
        "--model",
        shapes_model,
        "--track",
        "--device=cpu",
    )
    last = json.loads((tmp_path / "a.mp4.jsonl").read_bytes().splitlines()[-1])
    assert [item["track_id"] for item in last["objects"]] == [0, 1]


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "configs").glob("*.lua")))
def test_shipped_graphs_run(third_party, tmp_path, name):
    configs = shutil.copytree(ROOT / "configs", tmp_path / "configs")
    (configs / "models").symlink_to(third_party.models)
    photo, plugin = third_party.root / "models/bus.jpg", configs / "plugin.py"
    outcome = command(
        "run",
        photo,
        "--out",
        tmp_path,
        "--device=cpu",
        "--graph",
        configs / name,
        "--plugin",
        plugin,
    )
    assert outcome.exit_code == 0, outcome.output
    record = json.loads((tmp_path / "bus.jpg.jsonl").read_bytes())
    assert record["objects"] or record.get("attributes") or record.get("segmentation")
