"""How a job's memory and time grow with the length of a video and with the number of files."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import networks
from tests.support.clips import Clip

from ..workload import repeat

# A tracker, carried answers and a rule: all that remembers anything.
SCRIPT = """
local shapes = vi.model { file = "shapes.onnx", size = 160 }
function graph(stream)
  local count = 0
  stream:infer(shapes):track():infer("colour.onnx", { every = 15, keep = "vote" })
    :rule(function(frame) count = count + #frame.objects end)
end
"""


def measure(source: Path, script: Path, device: str, frames: int) -> dict:
    out = source.with_name(f"{source.name}.out")
    command = ["-m", "videoinfer", "run", source, "--graph", script, "--out", out]
    started = time.perf_counter()
    job = subprocess.Popen([sys.executable, *command, "--device", device], stdout=subprocess.PIPE)
    _, status, usage = os.wait4(job.pid, 0)
    seconds = time.perf_counter() - started
    if status or json.loads((out / "summary.json").read_bytes())["processed"] != frames:
        raise RuntimeError(f"the job on {source} did not process {frames} frames")
    figures = {"seconds": round(seconds, 1), "peak_mb": round(usage.ru_maxrss * 1024 / 1e6)}
    print(f"{source.name}: {json.dumps(figures)}", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--frames", type=int, default=4800, help="of the shorter video")
    parser.add_argument("--files", type=int, default=1000, help="in the smaller folder")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        networks.save(networks.shapes_detector(), folder / "shapes.onnx")
        networks.save(networks.colour_classifier(), folder / "colour.onnx")
        (script := folder / "graph.lua").write_text(SCRIPT)
        loop = Clip(frames=48, b_frames=0).write(folder / "loop.mp4")
        small = Clip(frames=5).write(folder / "warm-up.mp4")
        measure(small, script, options.device, 5)

        videos, folders = [], []
        for times in (options.frames // 48, options.frames // 48 * 10):
            video = repeat(loop, folder / f"{times * 48} frames.mp4", times)
            videos.append(measure(video, script, options.device, times * 48))
        for count in (options.files, options.files * 10):
            (files := folder / f"{count} files").mkdir()
            for index in range(count):
                (files / f"{index}.mp4").write_bytes(small.read_bytes())
            folders.append(measure(files, script, options.device, count * 5))
    for name, (less, more) in {"frames": videos, "files": folders}.items():
        ratios = {key: round(more[key] / less[key], 2) for key in less}
        print(f"ten times the {name}: {json.dumps(ratios)}")


if __name__ == "__main__":
    main()
