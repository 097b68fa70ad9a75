"""Disk and memory of a server whose files rotate every second: `python -m benchmarks.micro.soak`.

Each second stands for an hour of records, tables, recordings, crops and clips. For a small disk,
mount one and give it as --disk: `mount -t tmpfs -o size=20m tmpfs DIR`.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import networks
from tests.support.clips import Clip
from tests.support.serving import Server

SCRIPT = """function graph(stream)
  local found = stream:infer(vi.model { file = %s, size = 160 }):track()
  found:line { name = "gate", points = { { 0.35, 1 }, { 0.35, 0 } } }
  found:zone { name = "bay", points = { { 0.3, 0 }, { 0.4, 0 }, { 0.4, 0.5 }, { 0.3, 0.5 } } }
  stream:crops()
  stream:clips { before_seconds = 0.2, after_seconds = 0.2 }
  stream:video()
end"""


def site_flags(folder, model, out):
    """For a server that writes every kind of output. Its camera `gate.mp4` crosses a line."""
    (folder / "graph.lua").write_text(SCRIPT % json.dumps(str(model)))
    Clip(frames=30, b_frames=0).write(folder / "files/gate.mp4")
    files = "--graph", folder / "graph.lua", "--files", folder / "files", "--out", out
    return *files, "--device", "cpu", "--parquet"


def sample(server, out):
    """What must not grow, over all of the server's processes."""
    own, sizes = psutil.Process(server.process.pid), {}
    for folder, _, names in os.walk(out):
        for path in (Path(folder, name) for name in names):
            with suppress(FileNotFoundError):
                sizes[path] = path.stat().st_blocks * 512
    processes = [own, *own.children(recursive=True)]
    state = sum(size for path, size in sizes.items() if ".videoinfer" in path.parts)
    return {
        "output_kb": (sum(sizes.values()) - state) / 1e3,
        "state_kb": state / 1e3,
        "files": len(sizes),
        "memory_mb": sum(process.memory_info().rss for process in processes) / 1e6,
        "descriptors": sum(process.num_fds() for process in processes),
        "threads": sum(process.num_threads() for process in processes),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--cameras", type=int, default=3)
    parser.add_argument("--max-disk", default="3M")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--disk", type=Path, help="the folder in which to write")
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as site, tempfile.TemporaryDirectory(dir=flags.disk) as out:
        model = networks.save(networks.shapes_detector(), Path(site, "shapes.onnx"))
        given = *site_flags(Path(site), model, out), "--max-disk", flags.max_disk
        given += ("--workers", flags.workers) if flags.workers else ()
        with Server(Path(site), *given, "--rotate-seconds", 1) as server:
            for number in range(flags.cameras):
                server.add(f"camera{number}", "gate.mp4")
            print("The median and the most of each tenth of the run")
            for _ in range(10):
                samples, until = [], time.monotonic() + flags.seconds / 10
                while time.monotonic() < until:
                    time.sleep(0.5)
                    server.http.get("/events").raise_for_status()
                    samples.append(sample(server, out))
                for name in samples[0]:
                    values = [own[name] for own in samples]
                    print(f"{name} {statistics.median(values):.0f}/{max(values):.0f}", end="  ")
                deleted = server.metrics()["retention_deleted_bytes_total",]
                crossings = sum(own["lines"]["gate"]["in"] for own in server.sources().values())
                print(f"deleted_mb {deleted / 1e6:.1f}  crossings {crossings}", flush=True)
        print(server.log)


if __name__ == "__main__":
    main()
