"""96 distinct models, for the graph in many_models.lua, which has tracking and a cascade."""

from pathlib import Path

import numpy as np
import onnx

COPIES = {
    **dict.fromkeys(
        ["yolov5n_raw", "yolov8n", "yolov8n-seg", "yolov8n-pose", "deeplabv3_mnv2_voc"], 12
    ),
    "mobilenet_v2": 36,
}


def make_models(originals: Path, folder: Path) -> None:
    """A new folder of copies, with each convolution's weights moved by about 0.1%."""
    folder.mkdir()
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
