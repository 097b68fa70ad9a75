"""Small networks with the names and the files that their exporters would give them."""

import json

import numpy as np
import onnx

from tests.support import networks

LABELS = {"0": "red", "1": "green", "2": "blüe"}
CONFIG = {
    "model_type": "resnet",
    "architectures": ["ResNetForImageClassification"],
    "id2label": LABELS,
}
PROCESSOR = {
    "image_processor_type": "ViTImageProcessor",
    "size": {"height": 32, "width": 32},
    "image_mean": [0.5, 0.25, 0.0],
    "image_std": [0.5, 0.5, 0.25],
}


def named(model, outputs, image="pixel_values", metadata=None):
    """`outputs` has the shape that each declares for one image."""
    model.graph.node.insert(0, onnx.helper.make_node("Identity", [image], ["images"]))
    model.graph.input[0].name = image
    networks.rename_outputs(model, outputs)
    for output, shape in zip(model.graph.output, outputs.values(), strict=True):
        kind = onnx.TensorProto.FLOAT
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, kind, ["batch", *shape]))
    onnx.helper.set_model_props(model, metadata or {})
    return model


def answering(outputs, side=32, **options):
    """Gives these arrays, by name, for every image."""
    model = networks.answering(list(outputs.values()), side)
    return named(model, {name: np.shape(array) for name, array in outputs.items()}, **options)


def channel_means(side="side", gains=(1, 1, 1), **options):
    """Its three logits are the means of its input's channels, which shows their normalisation."""
    op = networks.Builder()
    means = op("Mul", op("ReduceMean", "images", axes=[2, 3], keepdims=0), op.constant(gains))
    return named(op.model(["batch", 3, side, side], [means]), {"logits": [3]}, **options)


def write(folder, model, config=CONFIG, processor=PROCESSOR, name="model.onnx"):
    """Gives the model's path."""
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for file, values in ("config.json", config), ("preprocessor_config.json", processor):
        if values is not None:
            (folder / file).write_text(json.dumps(values))
    return networks.save(model, folder / name)
