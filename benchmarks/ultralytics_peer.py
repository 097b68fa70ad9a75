"""Ultralytics' `predict` on the same videos, in as many processes as serve it best."""

import multiprocessing
import os
import time
from pathlib import Path


def _predict(index: int, video: Path, active, counts) -> None:
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
    from ultralytics import YOLO

    # Built from its description, without weights. It finds nothing, which spares it the NMS.
    model = YOLO("yolov8n.yaml")
    while True:
        for _ in model.predict(video, stream=True, half=True, batch=16, device=0, verbose=False):
            counts[index] += 1
            while index >= active.value and counts[index] >= 32:
                time.sleep(0.05)


def ultralytics_rates(
    paths: list[Path], process_counts: list[int], seconds: float = 4
) -> dict[int, float]:
    """Frames a second for each number of processes, once all have warmed up."""
    context = multiprocessing.get_context("spawn")
    active, counts = context.RawValue("i", 0), context.RawArray("q", max(process_counts))
    processes = [
        context.Process(target=_predict, args=(index, paths[index % len(paths)], active, counts))
        for index in range(len(counts))
    ]
    rates = {}
    try:
        for process in processes:
            process.start()
        while min(counts) < 32:
            if not all(process.is_alive() for process in processes):
                raise RuntimeError("an Ultralytics process died")
            time.sleep(0.2)
        for count in process_counts:
            active.value = count
            time.sleep(1)
            before, started = sum(counts), time.perf_counter()
            time.sleep(seconds)
            rates[count] = (sum(counts) - before) / (time.perf_counter() - started)
    finally:
        for process in processes:
            process.kill()
    return rates
