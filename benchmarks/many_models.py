"""96 open streams of 1080p H.264 and 96 distinct models, with tracking and a cascade.

Usage: python -m benchmarks.many_models MODELS_FOLDER footage.mp4
Needs nvidia-ml-py and psutil. many_models.lua is the graph.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx

from .command import report, whole_job
from .workload import make_folder

STREAMS = 96
COPIES = {
    **dict.fromkeys(
        ["yolov5n_raw", "yolov8n", "yolov8n-seg", "yolov8n-pose", "deeplabv3_mnv2_voc"], 12
    ),
    "mobilenet_v2": 36,
}


def make_models(originals: Path, folder: Path) -> Path:
    """Copies with each convolution's weights moved by about 0.1%, and the script that runs them."""
    random = np.random.default_rng(0)
    for name, count in COPIES.items():
        model = onnx.load(originals / f"{name}.onnx")
        kernels = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
        weights = [
            (item, onnx.numpy_helper.to_array(item))
            for item in model.graph.initializer
            if item.name in kernels
        ]
        for index in range(count):
            for item, values in weights:
                moved = values * (1 + 0.001 * random.standard_normal(values.shape, np.float32))
                item.CopyFrom(onnx.numpy_helper.from_array(moved, item.name))
            onnx.save(model, folder / f"{name}-{index}.onnx")
    return Path(shutil.copy(Path(__file__).with_suffix(".lua"), folder))


def many_models_job(
    originals: Path, videos: Path, frame_count: int, flags: list[object], device: str = "cuda"
) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        script = make_models(originals, Path(scratch))
        flags = ["--graph", script, "--open-sources", STREAMS, *flags]
        figures, summary = whole_job(videos, Path(scratch, "out"), flags, frame_count, device)
    models = summary["models"].values()
    crops = sum(model["images"] for model in models if model["task"] == "classify")
    return figures | {
        "distinct_models_run": len({model["fingerprint"] for model in models if model["images"]}),
        "crops_per_second": figures["rate"] * crops / frame_count,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help=f"a folder with {', '.join(COPIES)} as ONNX")
    parser.add_argument("footage", type=Path)
    parser.add_argument("--frames", type=int, default=600)
    parser.add_argument("--engine", default="torch")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        videos, frame_count = Path(scratch, "videos"), STREAMS * options.frames
        make_folder(options.footage, videos, STREAMS, options.frames)
        flags = ["--engine", options.engine, "--workers", 1]
        figures = many_models_job(options.models, videos, frame_count, flags)
    report("96 streams, 96 models", figures)


if __name__ == "__main__":
    main()
