"""Runs a command and watches it from outside: lines written, GPU memory and RAM."""

import json
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

from .workload import steady_rate


def gpu_bytes_used() -> int:
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used


def watch(command: list[object], out: Path | None = None, *, on_gpu: bool = True) -> dict:
    """Peak memory in GB, and samples of (seconds since launch, lines in the folder's results)."""
    if on_gpu:
        pynvml.nvmlInit()
        idle = gpu_bytes_used()
    offsets, lines, samples, gpu_bytes, ram_bytes = {}, 0, [], 0, 0
    started = time.perf_counter()
    process = psutil.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        if on_gpu:
            gpu_bytes = max(gpu_bytes, gpu_bytes_used() - idle)
        ram_bytes = max(ram_bytes, process.memory_info().rss)
        time.sleep(0.05)
        for path in out.glob("*.jsonl*") if out else ():
            name = path.name.removesuffix(".part")
            # It may be finished, and so renamed, at any moment.
            with suppress(FileNotFoundError):
                if path.stat().st_size > offsets.get(name, 0):
                    with path.open("rb") as file:
                        file.seek(offsets.get(name, 0))
                        lines += file.read().count(b"\n")
                        offsets[name] = file.tell()
        samples.append((time.perf_counter() - started, lines))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {"samples": samples, "gpu_gb": gpu_bytes / 1e9, "ram_gb": ram_bytes / 1e9}


def whole_job(
    videos: Path,
    out: Path,
    flags: list[object],
    frame_count: int,
    device: str = "cuda",
    *,
    zero_copy: bool = True,
    rate_of: Callable[[list], object] = steady_rate,
) -> tuple[dict, dict]:
    """The figures of one `videoinfer run`, and its summary."""
    command = [sys.executable, "-m", "videoinfer", "run", videos, "--out", out, *flags]
    command += ["--device", device, *["--require-zero-copy"] * (zero_copy and device != "cpu")]
    seen = watch(command, out, on_gpu=device != "cpu")
    samples, summary = seen.pop("samples"), json.loads((out / "summary.json").read_bytes())
    if samples[-1][1] != frame_count:
        raise RuntimeError(f"{samples[-1][1]} lines were written for {frame_count} frames")
    models, copies = summary["models"].values(), summary["copies"]
    objects = sum(path.read_bytes().count(b'"box"') for path in out.glob("*.jsonl"))
    figures = seen | {
        "rate": rate_of(samples),
        "first_result_seconds": next(seconds for seconds, lines in samples if lines),
        "total_seconds": samples[-1][0],
        "objects_per_frame": objects / frame_count,
        "images_per_batch": sum(m["images"] for m in models) / sum(m["batches"] for m in models),
        "pixel_bytes_copied": sum(
            copies[f"pixels_to_{side}"]["bytes"] for side in ("host", "device")
        ),
        "gpu": summary["device"]["description"],
        "input_sizes": sorted({size for model in models for size in model["input_sizes"]}),
        "limited_by": summary["limited_by"],
    }
    return figures, summary


def in_new_process(function, *arguments):
    """So that no measurement inherits another's memory or threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report(name: str, figures: object) -> None:
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))
    print(f"{name}: {json.dumps(rounded)}", flush=True)
