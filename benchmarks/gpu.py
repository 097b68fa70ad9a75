"""The folder job in one process on an NVIDIA GPU, beside its stages alone, in one run.

Usage: python -m benchmarks.gpu yolov8n.onnx footage.mp4
Needs nvidia-ml-py and psutil.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from .command import in_new_process, report, watch, whole_job
from .stages import decode_alone, model_stages, tracking_cost
from .workload import make_folder

VARIANTS = {"640x384": {}, "640x640": {"stride": 640}}
# What the libraries take before they have done any of our work.
LIBRARIES = """
import av, cupy, cv2, onnx, onnxruntime, time, torch
torch.nn.Conv2d(8, 8, 3).cuda().half()(torch.ones(1, 8, 8, 8).cuda().half()).cpu()
time.sleep(0.5)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="YOLOv8n with free batch, height and width")
    parser.add_argument("footage", type=Path)
    parser.add_argument("--files", type=int, default=96)
    parser.add_argument("--frames", type=int, default=600)
    parser.add_argument("--engine", default="torch")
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
            flags = ["--model", model, "--engine", options.engine, "--workers", 1]
            job, _ = whole_job(videos, Path(scratch, name), flags, options.files * options.frames)
            report(f"{name} job", job | {"share_of_decode_alone": job["rate"] / ceiling})
        report("tracking", in_new_process(tracking_cost, options.model, paths[:16], options.engine))


if __name__ == "__main__":
    main()
