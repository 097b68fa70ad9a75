"""Runs a command and watches it from outside: lines written, GPU memory and RAM."""

import functools
import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from statistics import fmean

import psutil

from .workload import seconds_at_tenths, steady_rate


@functools.cache
def _nvml():
    """NVIDIA's management library, which a run on the CPU does without, and the first GPU."""
    import pynvml

    pynvml.nvmlInit()
    return pynvml, pynvml.nvmlDeviceGetHandleByIndex(0)


def gpu_bytes_used() -> int:
    nvml, gpu = _nvml()
    return nvml.nvmlDeviceGetMemoryInfo(gpu).used


def load_now(*, on_gpu: bool) -> dict[str, float]:
    """How busy the machine has been since the last call, or over the driver's last period."""
    load = {"cores_busy": sum(psutil.cpu_percent(percpu=True)) / 100}
    if on_gpu:
        nvml, gpu = _nvml()
        load["gpu_busy_share"] = nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100
        load["nvdec_busy_share"] = nvml.nvmlDeviceGetDecoderUtilization(gpu)[0] / 100
    return load


def process_tree(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill_tree(root: psutil.Process) -> None:
    for process in process_tree(root):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def mean_load(loads: list[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(load[name] for load in loads) for name in next(iter(loads), ())}


def ram_bytes_used(root: psutil.Process) -> int:
    """Resident memory summed over the tree, so shared libraries count once for each process."""
    total = 0
    for process in process_tree(root):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


class LineCounter:
    """Counts the lines of a folder's results. It reads each byte once, and drops finished files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}
        self._finished: set[str] = set()
        self._lines = 0

    def count(self) -> int:
        # Listing bare names takes a fraction of the time that making a Path of each would.
        names = os.listdir(self._folder) if self._folder.exists() else []  # noqa: PTH208
        for name in set(names) - self._finished:
            final_name = name.removesuffix(".part")
            if not final_name.endswith(".jsonl"):
                continue
            # It may be finished, and so renamed, at any moment.
            with suppress(FileNotFoundError), (self._folder / name).open("rb", 0) as file:
                file.seek(self._offsets.get(final_name, 0))
                self._lines += file.read().count(b"\n")
                self._offsets[final_name] = file.tell()
                if name == final_name:
                    self._finished.add(name)
        return self._lines


def watch(command: list[object], out: Path | None = None, *, on_gpu: bool = True) -> dict:
    """Peak memory in GB, and samples of (seconds since launch, lines in the folder's results).

    Also the mean load between 10% and 90% of the lines, which shows what limits the job.
    """
    idle = gpu_bytes_used() if on_gpu else 0
    counter, samples, gpu_bytes, ram_bytes = out and LineCounter(out), [], 0, 0
    loads, started = [], time.perf_counter()
    process = psutil.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    for tick in count():
        # Asked before counting, so that the last count misses nothing.
        has_ended = process.poll() is not None
        samples.append((time.perf_counter() - started, counter.count() if counter else 0))
        if has_ended:
            break
        # Finding a tree's members reads about every process of the machine.
        if tick % 5 == 0:
            ram_bytes = max(ram_bytes, ram_bytes_used(process))
            loads.append((samples[-1][1], load_now(on_gpu=on_gpu)))
            if on_gpu:
                gpu_bytes = max(gpu_bytes, gpu_bytes_used() - idle)
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, shlex.join(process.args))
    steady = [load for lines, load in loads if 0.1 * samples[-1][1] < lines < 0.9 * samples[-1][1]]
    peaks = {"gpu_gb": gpu_bytes / 1e9, "ram_gb": ram_bytes / 1e9}
    return {"samples": samples} | peaks | mean_load(steady)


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
    some = b"".join(path.read_bytes() for path in islice(sorted(out.glob("*.jsonl")), 5))
    crops = sum(model["images"] for model in models if model["task"] in ("classify", "embed"))
    figures = seen | {
        "rate": rate_of(samples),
        "first_result_seconds": next(seconds for seconds, lines in samples if lines),
        "seconds_at_tenths": seconds_at_tenths(samples),
        "total_seconds": samples[-1][0],
        "objects_per_frame": some.count(b'"box"') / some.count(b"\n"),
        "bytes_per_frame": len(some) / some.count(b"\n"),
        "crops_per_frame": crops / frame_count,
        "distinct_models_run": len({model["fingerprint"] for model in models if model["images"]}),
        "files_by_decoder": dict(Counter(own["decoder"] for own in summary["sources"].values())),
        "images_per_batch": sum(m["images"] for m in models) / sum(m["batches"] for m in models),
        "pixel_bytes_copied": sum(
            copies[f"pixels_to_{side}"]["bytes"] for side in ("host", "device")
        ),
        "gpu": summary["device"]["description"],
        "input_sizes": sorted({size for model in models for size in model["input_sizes"]}),
        "limited_by": summary["limited_by"],
        "workers": summary.get("workers", {}).get("count", 0),
        "max_decoders_for_a_file": max(own["decoders"] for own in summary["sources"].values()),
    }
    return figures, summary


def in_new_process(function, *arguments, timeout_seconds: float | None = None):
    """So that no measurement inherits another's memory or threads, or outlives its time."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        future = pool.submit(function, *arguments)
        try:
            if not wait([future], timeout_seconds).done:
                raise TimeoutError(f"not done in {timeout_seconds:g} s")
        finally:
            if not future.done():
                kill_tree(worker)
        return future.result()


@contextmanager
def in_background(function: Callable, *arguments: object) -> Iterator[None]:
    """Runs an endless function in a process of its own."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def report(name: str, figures: object) -> None:
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))
    print(f"{name}: {json.dumps(rounded)}", flush=True)
