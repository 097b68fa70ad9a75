"""Builds an ONNX graph, with free batch, height and width, from DETR ResNet-50's safetensors."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

_WIDTH, _HEADS, _LAYERS = 256, 8, 6
_BLOCKS_BY_STAGE = (3, 4, 6, 3)


def detr_to_onnx(weights_file: Path, config_file: Path) -> onnx.ModelProto:
    graph = _DetrGraph(load_file(weights_file))
    graph.build("pixel_values", "logits", "pred_boxes")
    query_count = len(graph.weights["model.query_position_embeddings.weight"])
    logit_count = len(graph.weights["class_labels_classifier.bias"])

    def tensor(name: str, *shape: int | str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])

    inputs = [tensor("pixel_values", 3, "height", "width")]
    outputs = [tensor("logits", query_count, logit_count), tensor("pred_boxes", query_count, 4)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "detr", inputs, outputs, graph.initializers),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )
    settings = {"head": "detr", "names": json.loads(config_file.read_bytes())["id2label"]}
    helper.set_model_props(model, {"videoinfer": json.dumps(settings)})
    return model


class _DetrGraph:
    """Builds DETR's graph. Each method appends nodes and returns the name of its result."""

    def __init__(self, weights: dict[str, np.ndarray[Any, Any]]) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def build(self, image: str, logits: str, boxes: str) -> None:
        features = self._backbone(image)
        projection = [self._weight(f"model.input_projection.{part}") for part in ("weight", "bias")]
        memory = self._op("Conv", features, *projection)
        positions = self._positions(memory)
        memory = self._op("Transpose", self._reshape(memory, 0, _WIDTH, -1), perm=[0, 2, 1])
        for index in range(_LAYERS):
            layer = f"model.encoder.layers.{index}"
            memory = self._attend(memory, positions, memory, positions, f"{layer}.self_attn")
            memory = self._feed_forward(memory, layer)

        embeddings = self.weights["model.query_position_embeddings.weight"][None]
        slots = self._constant(embeddings)
        batch = self._op("Shape", memory, end=1)
        shape = self._op("Concat", batch, self._constant([1, 1], "int64"), axis=0)
        queries = self._op("Expand", self._constant(np.zeros_like(embeddings)), shape)
        for index in range(_LAYERS):
            layer = f"model.decoder.layers.{index}"
            queries = self._attend(queries, slots, queries, slots, f"{layer}.self_attn")
            queries = self._attend(queries, slots, memory, positions, f"{layer}.encoder_attn")
            queries = self._feed_forward(queries, layer)
        queries = self._norm(queries, "model.decoder.layernorm")

        self._linear(queries, "class_labels_classifier")
        self.nodes[-1].output[0] = logits
        for index in range(2):
            queries = self._op("Relu", self._linear(queries, f"bbox_predictor.layers.{index}"))
        self._op("Sigmoid", self._linear(queries, "bbox_predictor.layers.2"))
        self.nodes[-1].output[0] = boxes

    def _backbone(self, x: str) -> str:
        root = "model.backbone.conv_encoder.model"
        x = self._op("Relu", self._convolve(x, f"{root}.conv1", f"{root}.bn1", stride=2))
        x = self._op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, block_count in enumerate(_BLOCKS_BY_STAGE, 1):
            for index in range(block_count):
                block, stride = f"{root}.layer{stage}.{index}", 2 if stage > 1 and not index else 1
                y = self._op("Relu", self._convolve(x, f"{block}.conv1", f"{block}.bn1"))
                y = self._op("Relu", self._convolve(y, f"{block}.conv2", f"{block}.bn2", stride))
                y = self._convolve(y, f"{block}.conv3", f"{block}.bn3")
                if not index:
                    x = self._convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
                x = self._op("Relu", self._op("Add", y, x))
        return x

    def _positions(self, features: str) -> str:
        """`[1, rows * columns, 256]`: sines and cosines of the row, then of the column."""
        frequencies = 2 * np.pi / 10000 ** (np.arange(_WIDTH // 2) // 2 / (_WIDTH // 4))
        # Every second entry is a cosine, which is a sine a quarter turn on.
        phases = np.arange(_WIDTH // 2) % 2 * np.pi / 2
        grid = self._op("Shape", features, start=2)
        full_shape = self._op("Concat", grid, self._constant([1], "int64"), axis=0)
        zero, one = self._constant(0, "int64"), self._constant(1, "int64")
        halves = []
        for index, shape in ((zero, (-1, 1, 1)), (one, (1, -1, 1))):
            count = self._op("Gather", grid, index)
            steps = self._op("Range", one, self._op("Add", count, one), one)
            as_floats = [
                self._op("Cast", item, to=onnx.TensorProto.FLOAT) for item in (steps, count)
            ]
            share = self._reshape(self._op("Div", *as_floats), *shape)
            angles = self._op("Mul", share, self._constant(frequencies))
            waves = self._op("Sin", self._op("Add", angles, self._constant(phases)))
            halves.append(self._op("Expand", waves, full_shape))
        return self._reshape(self._op("Concat", *halves, axis=2), 1, -1, _WIDTH)

    def _attend(
        self, x: str, x_positions: str, source: str, source_positions: str, name: str
    ) -> str:
        def heads(value: str, order: list[int]) -> str:
            return self._op("Transpose", self._reshape(value, 0, 0, _HEADS, -1), perm=order)

        gain = (_WIDTH // _HEADS) ** -0.5
        query = self._linear(self._op("Add", x, x_positions), f"{name}.q_proj", gain)
        key = self._linear(self._op("Add", source, source_positions), f"{name}.k_proj")
        value = self._linear(source, f"{name}.v_proj")
        scores = self._op("MatMul", heads(query, [0, 2, 1, 3]), heads(key, [0, 2, 3, 1]))
        mixed = self._op("MatMul", self._op("Softmax", scores, axis=-1), heads(value, [0, 2, 1, 3]))
        mixed = self._reshape(self._op("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, _WIDTH)
        return self._norm(
            self._op("Add", x, self._linear(mixed, f"{name}.out_proj")), f"{name}_layer_norm"
        )

    def _feed_forward(self, x: str, layer: str) -> str:
        y = self._linear(self._op("Relu", self._linear(x, f"{layer}.fc1")), f"{layer}.fc2")
        return self._norm(self._op("Add", x, y), f"{layer}.final_layer_norm")

    def _convolve(self, x: str, name: str, norm: str, stride: int = 1) -> str:
        """A convolution with the batch norm behind it folded in."""
        weights = self.weights
        kernel = weights[f"{name}.weight"]
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
        folded = self._constant(kernel * gain[:, None, None, None]), self._constant(bias)
        return self._op("Conv", x, *folded, strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4)

    def _linear(self, x: str, name: str, gain: float = 1.0) -> str:
        product = self._op("MatMul", x, self._constant(self.weights[f"{name}.weight"].T * gain))
        return self._op("Add", product, self._constant(self.weights[f"{name}.bias"] * gain))

    def _norm(self, x: str, name: str) -> str:
        scale, bias = self._weight(f"{name}.weight"), self._weight(f"{name}.bias")
        return self._op("LayerNormalization", x, scale, bias)

    def _reshape(self, x: str, *shape: int) -> str:
        return self._op("Reshape", x, self._constant(shape, "int64"))

    def _weight(self, name: str) -> str:
        return self._constant(self.weights[name])

    def _constant(self, value: Any, dtype: str = "float32") -> str:
        name = f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name
