"""A folder of clips, models and a script, for jobs that are broken off and must go on."""

import shutil
from pathlib import Path

from tests.support import networks
from tests.support.clips import Clip
from tests.support.jobs import summary

# Every kind of state: tracks with looks, carried and voted answers, and both kinds of rule.
SCRIPT = """
local shapes = vi.model { file = "shapes.onnx", size = 160 }
local colour = vi.model { file = "colour.onnx" }
local look = vi.model { file = "colour.onnx", name = "look", task = "embed" }
local ground = vi.model { file = "ground.onnx", task = "semantic", names = { "a" }, masks = true }

function graph(stream)
  local seen, total = {}, 0
  local found = stream:infer(shapes, { every = 2 }):rule(function(frame)
    if frame.frame % 30 >= 22 and frame.objects[1] then frame.objects[1]:drop() end
  end)
  local tracked = found:infer(look):track { predict = true, lost_seconds = 0.1 }
  tracked:rule(function(frame) total = total + #frame.objects end)
  tracked:infer(colour, { every = 7, keep = "vote" })
  tracked:infer(look, { name = "mean", every = 5, keep = "vote" })
  tracked:where { label = "patch" }:infer(ground, { every = 50 })
  tracked:rule(function(frame)
    if frame.frame == 21 then error("not this one") end
    for _, object in ipairs(frame.objects) do
      if object.track_id then seen[object.track_id] = (seen[object.track_id] or 0) + 1 end
    end
    for id, age in pairs(seen) do frame:emit("age", { id = id, age = age, total = total }) end
  end):rule("count")
end
"""
PLUGIN = """
def count(frame):
    frame.state["calls"] = frame.state.get("calls", 0) + 1
    frame.emit("calls", count=frame.state["calls"])
"""
CLIPS = {
    "a.mp4": Clip(frames=150),
    "gate/b.ts": Clip(frames=110, container="mpegts"),
    "gate/c.mkv": Clip(frames=9, container="matroska"),
}


def write_project(folder, models):
    for name, clip in CLIPS.items():
        clip.write(folder / "in" / name)
    for model in models:
        shutil.copy(model, folder)
    networks.save(networks.answering([[[[1.0, -1], [-1, 1]]]]), folder / "ground.onnx")
    (folder / "graph.lua").write_text(SCRIPT)
    (folder / "plugin.py").write_text(PLUGIN)
    return folder


def arguments(project, out, device="cpu"):
    graph = ["--graph", project / "graph.lua", "--plugin", project / "plugin.py"]
    return ["run", project / "in", "--out", out, "--device", device, *graph]


def accounts(out):
    keys = "status message finished frames processed skipped failed crops_skipped".split()
    return {name: [source[k] for k in keys] for name, source in summary(out)["sources"].items()}


def with_hazards(project, folder, *marks):
    """A copy of the project whose script calls `hazards.py`, and the command that runs it."""
    shutil.copytree(project, folder, dirs_exist_ok=True)
    plugin = shutil.copy(Path(__file__).with_name("hazards.py"), folder)
    (folder / "graph.lua").write_text(
        SCRIPT.replace(':rule("count")', ':rule("count"):rule("hazard")')
    )
    for mark in marks:
        (folder / mark).touch()
    return [*arguments(folder, folder / "out"), "--plugin", plugin]


def worker_ids(folder):
    return [int(path.name.removeprefix("pid-")) for path in folder.glob("pid-*")]
