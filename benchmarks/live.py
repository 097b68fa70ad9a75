"""`videoinfer serve` with paced 1080p30 files as cameras: drops, delay and memory."""

import argparse
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
import pynvml

from .command import report
from .workload import make_folder, repeat

LOOP_FRAMES = 120
SETTLED_SECONDS = 20


def get(url: str) -> bytes:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read()


def serve(folder: Path, name: str, model: Path, streams: int, seconds: int, size: int) -> None:
    (videos := folder / f"{name} videos").mkdir()
    first = repeat(folder / "loop/000.mp4", videos / "0.mp4", seconds * 30 // LOOP_FRAMES)
    for index in range(1, streams):
        (videos / f"{index}.mp4").hardlink_to(first)
    script, out = folder / "graph.lua", folder / name
    script.write_text(
        f"local model = vi.model {{ file = {json.dumps(str(model.absolute()))}, size = {size} }}\n"
        "function graph(stream) stream:infer(model):track() end"
    )
    flags = ["--graph", script, "--out", out, "--pace", "once", "--port", "0", "--device", "cuda"]
    command = [sys.executable, "-m", "videoinfer", "serve", videos, *flags, "--require-zero-copy"]
    gpu, memory = pynvml.nvmlDeviceGetHandleByIndex(0), []
    with psutil.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = (print(line, end="") or line for line in server.stderr)
            url = next(found[0] for line in lines if (found := re.search(r"http://[\w.:]+", line)))
            started = time.monotonic()
            while {source["state"] for source in json.loads(get(f"{url}/sources")).values()} != {
                "ended"
            }:
                get(f"{url}/metrics")
                if SETTLED_SECONDS < time.monotonic() - started < seconds:
                    memory.append(
                        (server.memory_info().rss, pynvml.nvmlDeviceGetMemoryInfo(gpu).used)
                    )
                time.sleep(5)
            buckets = re.findall(r'bucket\{le="([^"]+)".* (\S+)', get(f"{url}/metrics").decode())
        finally:
            server.send_signal(signal.SIGINT)

    def share_within(bound: str) -> float:
        within, total = (sum(float(n) for le, n in buckets if le == b) for b in (bound, "+Inf"))
        return round(100 * within / total, 3)

    summary = json.loads((out / "summary.json").read_bytes())
    sources = summary["sources"].values()
    totals = {key: sum(s[key] for s in sources) for key in ("frames", "processed", "dropped")}
    written = sum(path.read_bytes().count(b"\n") for path in out.glob("*.jsonl"))
    if written != totals["processed"] or {source["status"] for source in sources} != {"ok"}:
        raise RuntimeError(f"{written} lines were written, and the summary says {summary}")
    shares = [source["processed"] / source["frames"] for source in sources]
    figures = {
        "gpu": summary["device"]["description"],
        "input_sizes": [
            size for model in summary["models"].values() for size in model["input_sizes"]
        ],
        "least_and_most_share_processed": [min(shares), max(shares)],
        "latency_seconds": summary["latency_seconds"],
        "percent_within_100_and_500_ms": [share_within("0.1"), share_within("0.5")],
        "ram_gb": [ram / 1e9 for ram, _ in memory[:: max(1, len(memory) // 5)] + memory[-1:]],
        "gpu_gb": [used / 1e9 for _, used in memory[:: max(1, len(memory) // 5)] + memory[-1:]],
    }
    report(name, totals | figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="YOLOv8n with free height and width")
    parser.add_argument("footage", type=Path)
    parser.add_argument("--streams", type=int, default=96)
    parser.add_argument("--seconds", type=int, default=180)
    parser.add_argument("--overload-seconds", type=int, default=40)
    parser.add_argument("--overload-size", type=int, default=1536, help="to make the model slow")
    options = parser.parse_args()
    pynvml.nvmlInit()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # As cameras do, it has no B-frames, so a frame needs no packet but its own.
        make_folder(options.footage, folder / "loop", 1, LOOP_FRAMES, bf="0")
        for name, seconds, size in [
            ("steady", options.seconds, 640),
            ("overload", options.overload_seconds, options.overload_size),
        ]:
            if seconds:
                serve(folder, name, options.model, options.streams, seconds, size)


if __name__ == "__main__":
    main()
