"""The folder job on an NVIDIA GPU, beside its stages alone and Ultralytics, in one run.

Usage: python -m benchmarks.gpu yolov8n.onnx footage.mp4
Needs nvidia-ml-py and psutil, and ultralytics for the last row.
"""

import argparse
import json
import multiprocessing
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .command import watch
from .stages import decode_alone, model_stages
from .ultralytics_peer import ultralytics_rates
from .workload import make_folder, steady_rate

VARIANTS = {"640x384": {}, "640x640": {"stride": 640}}
# What the libraries take before they have done any of our work.
LIBRARIES = """
import av, cupy, cv2, onnx, onnxruntime, time, torch
torch.nn.Conv2d(8, 8, 3).cuda().half()(torch.ones(1, 8, 8, 8).cuda().half()).cpu()
time.sleep(0.5)
"""


def in_new_process(function, *arguments):
    """So that no measurement inherits another's memory or threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def whole_job(videos: Path, model: Path, engine: str, frame_count: int) -> dict:
    out = model.with_suffix(".results")
    command = [sys.executable, "-m", "videoinfer", "run", videos, "--out", out, "--model", model]
    seen = watch([*command, "--device", "cuda", "--engine", engine, "--require-zero-copy"], out)
    samples, summary = seen.pop("samples"), json.loads((out / "summary.json").read_bytes())
    if samples[-1][1] != frame_count:
        raise RuntimeError(f"{samples[-1][1]} lines were written for {frame_count} frames")
    [usage] = summary["models"].values()
    objects = sum(path.read_bytes().count(b'"box"') for path in out.glob("*.jsonl"))
    return seen | {
        "rate": steady_rate(samples),
        "first_result_seconds": next(seconds for seconds, lines in samples if lines),
        "total_seconds": samples[-1][0],
        "objects_per_frame": objects / frame_count,
        "frames_per_batch": usage["frames"] / usage["batches"],
        "bytes_copied": {name: total["bytes"] for name, total in summary["copies"].items()},
        "ran_on": [summary["device"]["description"], usage["engine"], *usage["input_sizes"]],
        "limited_by": summary["limited_by"],
    }


def report(name: str, figures: object) -> None:
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))
    print(f"{name}: {json.dumps(rounded)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="YOLOv8n with free batch, height and width")
    parser.add_argument("footage", type=Path)
    parser.add_argument("--files", type=int, default=96)
    parser.add_argument("--frames", type=int, default=600)
    parser.add_argument("--engine", default="torch")
    parser.add_argument("--peer-processes", type=int, nargs="*", default=[1, 4, 8, 12, 16, 20])
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        videos = Path(scratch, "videos")
        paths = make_folder(options.footage, videos, options.files, options.frames)
        ceiling = in_new_process(decode_alone, paths)
        report("decode alone, frames/s", ceiling)
        libraries = watch([sys.executable, "-c", LIBRARIES])
        report("libraries alone", {key: libraries[key] for key in ("gpu_gb", "ram_gb")})
        for name, settings in VARIANTS.items():
            model = Path(shutil.copy(options.model, Path(scratch, f"{name}.onnx")))
            model.with_suffix(".json").write_text(json.dumps(settings))
            stages = in_new_process(model_stages, model, paths[0], options.engine)
            report(f"{name} stages alone, frames/s", stages)
            job = whole_job(videos, model, options.engine, options.files * options.frames)
            report(f"{name} job", job | {"share_of_decode_alone": job["rate"] / ceiling})
        if options.peer_processes:
            report(
                "Ultralytics, frames/s by processes",
                ultralytics_rates(paths, options.peer_processes),
            )


if __name__ == "__main__":
    main()
