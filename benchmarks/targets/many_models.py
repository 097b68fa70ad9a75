"""96 open streams of 1080p H.264 and 96 distinct models, with tracking and a cascade.

many_models.lua is the graph.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx

from ..command import whole_job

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
