"""`videoinfer serve` with 1080p30 streams: drops, delay and memory.

Usage: python -m benchmarks.targets.live yolov8n.onnx footage.mp4
A case whose seconds are 0 is left out, and each is printed as soon as it is measured.
"""

import argparse
import json
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from ..command import gpu_bytes_used, report
from ..workload import make_folder, repeat
from .cameras import cameras

LOOP_FRAMES = 120
WARM_UP_SECONDS = 20


def get(url: str) -> bytes:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read()


def frame_counts(url: str) -> Counter[str]:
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
def serving(
    sources: list, out: Path, model: Path, size: int, device: str
) -> Iterator[tuple[psutil.Popen, str]]:
    (script := out.with_suffix(".lua")).write_text(
        f"local model = vi.model {{ file = {json.dumps(str(model.absolute()))}, size = {size} }}\n"
        "function graph(stream) stream:infer(model):track() end"
    )
    flags = ["--graph", script, "--out", out, "--pace", "once", "--port", "0", "--device", device]
    flags += ["--require-zero-copy"] * (device != "cpu")
    command = [sys.executable, "-m", "videoinfer", "serve", *sources, *flags]
    with psutil.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as server:
        relay = None
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r"Serving on (http://[^/\s]+)", line):
                    break
            else:
                raise RuntimeError(f"the server ended with status {server.wait()}")
            # A full pipe would block the server's threads when they log.
            relay = threading.Thread(target=sys.stderr.writelines, args=[server.stderr])
            relay.start()
            yield server, found[1]
        finally:
            if server.poll() is None:
                server.send_signal(signal.SIGINT)
            if relay:
                relay.join()


def paced_files(
    video: Path, model: Path, streams: int, seconds: int, size: int, device: str
) -> dict:
    """From the first frame of the first to the last frame of the last."""
    (videos := video.with_suffix("")).mkdir()
    for index in range(streams):
        (videos / f"{index}.mp4").hardlink_to(video)
    out, memory = video.with_suffix(".out"), []
    with serving([videos], out, model, size, device) as (server, url):
        started = time.monotonic()
        while any(one["state"] != "ended" for one in json.loads(get(f"{url}/sources")).values()):
            get(f"{url}/metrics")
            if WARM_UP_SECONDS < time.monotonic() - started < seconds:
                memory.append(
                    (server.memory_info().rss, 0 if device == "cpu" else gpu_bytes_used())
                )
            time.sleep(5)
        counts = frame_counts(url)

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
        "min_and_max_share_processed": [min(shares), max(shares)],
        "latency_seconds": summary["latency_seconds"],
        "ram_gb": [ram / 1e9 for ram, _ in memory],
        "gpu_gb": [used / 1e9 for _, used in memory],
    }


def over_the_network(video: Path, model: Path, streams: int, seconds: int, device: str) -> dict:
    """Cameras do not wait for their decoders, so the start is counted apart."""
    out = video.with_suffix(".out")
    with cameras(video, streams) as urls, serving(urls, out, model, 640, device) as (_, url):
        time.sleep(WARM_UP_SECONDS)
        at_first = frame_counts(url)
        time.sleep(seconds)
        return outcome(frame_counts(url) - at_first) | {"dropped_at_the_start": at_first["dropped"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="YOLOv8n with free height and width")
    parser.add_argument("footage", type=Path)
    parser.add_argument("--streams", type=int, default=96)
    parser.add_argument("--seconds", type=int, default=180)
    parser.add_argument("--overload-seconds", type=int, default=28)
    parser.add_argument("--overload-size", type=int, default=1664, help="to make the model slow")
    parser.add_argument("--network-seconds", type=int, default=20)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    options = parser.parse_args()
    model, streams, device = options.model, options.streams, options.device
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
                paced = video(name, seconds)
                report(name, paced_files(paced, model, streams, seconds, size, device))
        if seconds := options.network_seconds:
            longer = video("network", seconds + WARM_UP_SECONDS + 20)
            report("network", over_the_network(longer, model, streams, seconds, device))


if __name__ == "__main__":
    main()
