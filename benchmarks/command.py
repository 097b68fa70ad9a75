"""Runs a command and watches it from outside: lines written, GPU memory and RAM."""

import subprocess
import time
from pathlib import Path

import psutil
import pynvml


def watch(command: list[object], out: Path | None = None) -> dict:
    """Peak memory in GB, and samples of (seconds since launch, lines in the folder's results)."""
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = pynvml.nvmlDeviceGetMemoryInfo(gpu).used
    offsets, lines, samples, gpu_bytes, ram_bytes = {}, 0, [], 0, 0
    started = time.perf_counter()
    process = psutil.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        gpu_bytes = max(gpu_bytes, pynvml.nvmlDeviceGetMemoryInfo(gpu).used - idle)
        ram_bytes = max(ram_bytes, process.memory_info().rss)
        time.sleep(0.05)
        for path in out.glob("*.jsonl") if out else ():
            if path.stat().st_size > offsets.get(path, 0):
                with path.open("rb") as file:
                    file.seek(offsets.get(path, 0))
                    lines += file.read().count(b"\n")
                    offsets[path] = file.tell()
        samples.append((time.perf_counter() - started, lines))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {"samples": samples, "gpu_gb": gpu_bytes / 1e9, "ram_gb": ram_bytes / 1e9}
