"""`videoinfer serve` with 1080p30 streams: drops, delay and memory."""

import argparse
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import pynvml

from .cameras import cameras
from .command import report
from .workload import make_folder, repeat

LOOP_FRAMES = 120
SETTLED_SECONDS = 20


def get(url: str) -> bytes:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read()


def tallies(url: str) -> Counter[str]:
    """Over all sources: frames by outcome, and by the bound of their delay."""
    pattern = r'^videoinfer_source_\w+\{(?:le|outcome)="([^"]+)".* (\S+)$'
    counts = Counter[str]()
    for key, count in re.findall(pattern, get(f"{url}/metrics").decode(), re.MULTILINE):
        counts[key] += int(float(count))
    return counts


def outcome(counts: Counter[str]) -> dict:
    within = [round(100 * counts[bound] / counts["+Inf"], 3) for bound in ("0.1", "0.5")]
    frames = {key: counts[key] for key in ("processed", "dropped", "failed")}
    return frames | {"percent_within_100_and_500_ms": within}


@contextmanager
def serving(sources: list, out: Path, model: Path, size: int) -> Iterator[tuple[psutil.Popen, str]]:
    (script := out.with_suffix(".lua")).write_text(
        f"local model = vi.model {{ file = {json.dumps(str(model.absolute()))}, size = {size} }}\n"
        "function graph(stream) stream:infer(model):track() end"
    )
    flags = ["--graph", script, "--out", out, "--pace", "once", "--port", "0", "--device", "cuda"]
    command = [sys.executable, "-m", "videoinfer", "serve", *sources, *flags, "--require-zero-copy"]
    with psutil.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = (print(line, end="") or line for line in server.stderr)
            yield server, next(line.split()[-1][:-1] for line in lines if "Serving on" in line)
        finally:
            server.send_signal(signal.SIGINT)


def paced_files(video: Path, model: Path, streams: int, seconds: int, size: int) -> dict:
    """From the first frame of the first to the last frame of the last."""
    (videos := video.with_suffix("")).mkdir()
    for index in range(streams):
        (videos / f"{index}.mp4").hardlink_to(video)
    out, gpu, memory = video.with_suffix(".out"), pynvml.nvmlDeviceGetHandleByIndex(0), []
    with serving([videos], out, model, size) as (server, url):
        started = time.monotonic()
        while any(one["state"] != "ended" for one in json.loads(get(f"{url}/sources")).values()):
            get(f"{url}/metrics")
            if SETTLED_SECONDS < time.monotonic() - started < seconds:
                memory.append((server.memory_info().rss, pynvml.nvmlDeviceGetMemoryInfo(gpu).used))
            time.sleep(5)
        counts = tallies(url)

    summary = json.loads((out / "summary.json").read_bytes())
    sources, [used_model] = summary["sources"].values(), summary["models"].values()
    written = sum(path.read_bytes().count(b"\n") for path in out.glob("*.jsonl"))
    if written != counts["processed"] or {source["status"] for source in sources} != {"ok"}:
        raise RuntimeError(f"{written} lines were written, and the summary says {summary}")
    shares = [source["processed"] / source["frames"] for source in sources]
    memory = memory[:: max(1, len(memory) // 5)] + memory[-1:]
    return outcome(counts) | {
        "gpu": summary["device"]["description"],
        "input_sizes": used_model["input_sizes"],
        "least_and_most_share_processed": [min(shares), max(shares)],
        "latency_seconds": summary["latency_seconds"],
        "ram_gb": [ram / 1e9 for ram, _ in memory],
        "gpu_gb": [used / 1e9 for _, used in memory],
    }


def over_the_network(video: Path, model: Path, streams: int, seconds: int) -> dict:
    """Cameras do not wait for their decoders, so the start is counted apart."""
    out = video.with_suffix(".out")
    with cameras(video, streams) as urls, serving(urls, out, model, 640) as (_, url):
        time.sleep(SETTLED_SECONDS)
        at_first = tallies(url)
        time.sleep(seconds)
        return outcome(tallies(url) - at_first) | {"dropped_at_the_start": at_first["dropped"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="YOLOv8n with free height and width")
    parser.add_argument("footage", type=Path)
    parser.add_argument("--streams", type=int, default=96)
    parser.add_argument("--seconds", type=int, default=180)
    parser.add_argument("--overload-seconds", type=int, default=28)
    parser.add_argument("--overload-size", type=int, default=1664, help="to make the model slow")
    parser.add_argument("--network-seconds", type=int, default=20)
    options = parser.parse_args()
    model, streams = options.model, options.streams
    pynvml.nvmlInit()
    with tempfile.TemporaryDirectory() as scratch:
        # As cameras do, it has no B-frames, so a frame needs no packet but its own.
        [loop] = make_folder(options.footage, Path(scratch, "loop"), 1, LOOP_FRAMES, bf="0")

        def video(name: str, seconds: int) -> Path:
            return repeat(loop, Path(scratch, f"{name}.mp4"), seconds * 30 // LOOP_FRAMES)

        for name, seconds, size in [
            ("steady", options.seconds, 640),
            ("overload", options.overload_seconds, options.overload_size),
        ]:
            if seconds:
                report(name, paced_files(video(name, seconds), model, streams, seconds, size))
        if seconds := options.network_seconds:
            longer = video("network", seconds + SETTLED_SECONDS + 20)
            report("network", over_the_network(longer, model, streams, seconds))


if __name__ == "__main__":
    main()
