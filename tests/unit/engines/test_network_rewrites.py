"""The rewrites that prepare a network for a GPU."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.support import networks
from videoinfer.engines.network import Network
from videoinfer.engines.onnxruntime import cpu_session
from videoinfer.engines.rewrites import for_gpu
from videoinfer.errors import ModelError


def output_types(network):
    """The element type of each node's result, by operator, after a strict check of the graph."""
    model = onnx.shape_inference.infer_shapes(network.model, check_type=True, strict_mode=True)
    values = {
        v.name: v.type.tensor_type.elem_type for v in [*model.graph.value_info, *model.graph.output]
    }
    return [(node.op_type, values[node.output[0]]) for node in model.graph.node]


def test_fp16_ends_at_the_last_convolution():
    types = output_types(for_gpu(Network(networks.convolutional(), "net"), "fp16", 8))
    half = [kind for kind, element in types if element == TensorProto.FLOAT16]
    full = [kind for kind, element in types if element == TensorProto.FLOAT]
    assert half == ["Conv", "Sigmoid", "Mul", "MaxPool", "Resize", "Concat", "Conv"]
    assert full == ["Cast", "Sigmoid", "Reshape", "Add"]


def test_what_would_overflow_stays_fp32():
    op = networks.Builder()
    identity = op.constant(np.eye(3).reshape(3, 3, 1, 1))
    x = op("Mul", op("Conv", "images", identity), op.constant(1e5))
    x = op("Conv", op("Sqrt", op("Pow", x, op.constant(0.5))), identity)
    types = dict(output_types(for_gpu(Network(op.model([1, 3, 8, 8], [x]), "net"), "fp16", 1)))
    assert types["Conv"] == TensorProto.FLOAT16
    assert types["Mul"] == types["Pow"] == types["Sqrt"] == TensorProto.FLOAT


def test_the_original_is_left_alone():
    network = Network(networks.convolutional(1, (32, 32)), "net")
    before = network.model.SerializeToString()
    assert for_gpu(network, "fp16", 8).input.batch is None
    assert network.model.SerializeToString() == before


def test_a_batch_stays_fixed_if_rows_would_mix(caplog):
    op = networks.Builder()
    model = op.model([1, 3, 8, 8], [op("Sub", "images", op("ReduceMean", "images"))])
    assert for_gpu(Network(model, "net"), "fp32", 8).input.batch == 1
    assert "dynamic batch" in caplog.text


def test_nodes_out_of_order_are_sorted(tmp_path):
    model = networks.convolutional()
    model.graph.node.reverse()
    loaded = Network.load(networks.save(model, tmp_path / "net.onnx"))
    assert len(output_types(loaded)) == len(model.graph.node)


@pytest.mark.parametrize("feeder", [0, 2])
def test_a_cycle_is_called_one(tmp_path, feeder):
    model = networks.convolutional()
    model.graph.node[0].input[0] = model.graph.node[feeder].output[0]
    with pytest.raises(ModelError, match=r"has a cycle: the \w+ node that gives 't[0-2]_0'"):
        Network.load(networks.save(model, tmp_path / "net.onnx"))


def test_a_file_that_lists_its_weights_as_inputs_runs_and_takes_batches(tmp_path):
    model = networks.convolutional(1, (32, 32))
    model.ir_version, graph = 3, model.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1, "i8"), "unused"))
    for item in graph.initializer:
        graph.input.append(onnx.helper.make_tensor_value_info(item.name, item.data_type, item.dims))
    loaded = Network.load(networks.save(model, tmp_path / "net.onnx"))
    cpu_session(loaded.model, 1)
    assert for_gpu(loaded, "fp16", 8).input.batch is None
