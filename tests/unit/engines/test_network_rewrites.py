"""The rewrites that prepare a network for a GPU."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.support import networks
from videoinfer.devices import open_device
from videoinfer.engines import create_engine
from videoinfer.engines.base import EngineOptions, run_from_host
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


def dense(op, x, inputs=8, outputs=8, gain=1.0):
    weights = np.random.default_rng(len(op.nodes)).normal(size=(inputs + 1, outputs)) * gain / 3
    return op("Add", op("MatMul", x, op.constant(weights[1:])), op.constant(weights[0]))


def halved(op, result, opset=20, **options):
    """The operators that give fp16 and fp32, and the torch engine's error in the result."""
    pytest.importorskip("torch")
    network = Network(op.model([2, 3, 8, 8], [result], opset=opset), "net")
    rewritten, images = for_gpu(network, "fp16", 2, **options), network.input.noise(2)
    images = images.astype("f2").astype("f4")
    [expected] = cpu_session(network.model, 1).run(None, {"images": images})
    device = open_device("cpu")
    engine = create_engine("torch", rewritten, EngineOptions(*[(3, 8, 8)] * 3, 2), device)
    [found] = run_from_host(engine, images, device.stream())
    types = output_types(rewritten)
    half, full = (
        [kind for kind, element in types if element == wanted]
        for wanted in (TensorProto.FLOAT16, TensorProto.FLOAT)
    )
    return half, full, np.abs(found - expected).max()


def transformer_layer(op):
    x = op("LayerNormalization", dense(op, "images"), op.constant(np.ones(8)))
    scores = op("Div", op("MatMul", x, op("Transpose", x, perm=[0, 1, 3, 2])), op.constant(8**0.5))
    shares = op("Cast", op("Softmax", scores), to=TensorProto.FLOAT)
    shares = op("Where", op("IsNaN", shares), op.constant(0), shares)
    x = op("Gelu", op("Add", x, op("MatMul", shares, x)))
    return op("MatMul", op("ReduceMean", x, op.integers(2)), op.constant(np.eye(8)))


def test_a_transformer_has_no_casts_inside():
    half, full, error = halved(op := networks.Builder(), transformer_layer(op))
    assert "Cast" not in half and full == ["Cast"] and error < 0.01


def test_norms_can_be_kept_in_fp32():
    _, full, error = halved(op := networks.Builder(), transformer_layer(op), fp32_norms=True)
    assert set(full) == {"Cast", "LayerNormalization", "ReduceMean"} and error < 0.01


@pytest.mark.parametrize("square", ["Pow", "Mul"])
@pytest.mark.parametrize("gain", [2000, 0])
def test_a_norm_that_is_written_out_neither_overflows_nor_divides_by_zero(square, gain):
    x = dense(op := networks.Builder(), "images", gain=gain)
    squares = op(square, x, x if square == "Mul" else op.constant(2))
    variance = op("Add", op("ReduceMean", squares, op.integers(-1)), op.constant(1e-12))
    assert halved(op, dense(op, op("Div", x, op("Sqrt", variance))))[2] < 0.01


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_mask_of_the_lowest_float_gives_no_nan(is_computed):
    op, lowest = networks.Builder(), np.finfo("f4").min
    # The last row is masked whole.
    is_masked = np.tri(8, dtype=bool)
    mask = op.constant(is_masked * lowest)
    if is_computed:
        mask = op("Where", op.constant(is_masked, bool), op.constant(lowest), op.constant(0))
    half, _, error = halved(op, dense(op, op("Softmax", op("Add", dense(op, "images"), mask))))
    assert half.count("Add") == 2 and "Softmax" in half and error < 0.01


def test_boxes_that_a_decoder_refines_keep_their_precision():
    op = networks.Builder()
    features = dense(op, "images")
    anchors = np.random.default_rng(0).normal(size=(3, 8, 2)) * 2
    anchors[0, 0] = np.finfo("f4").max
    points = op("Sigmoid", op("Add", dense(op, features, 8, 2, 0.01), op.constant(anchors)))
    for _ in range(3):
        grid = op("Sub", op("Mul", points, op.constant(2)), op.constant(1))
        sampled = op("GridSample", op("Transpose", features, perm=[0, 3, 1, 2]), grid)
        sampled = op("Add", op("Transpose", sampled, perm=[0, 2, 3, 1]), dense(op, points, 2, 8))
        inside = op("Clip", points, op.constant(1e-3), op.constant(0.999))
        logits = op("Log", op("Div", inside, op("Sub", op.constant(1), inside)))
        points = op("Sigmoid", op("Add", logits, dense(op, sampled, 8, 2, 0.01)))
    half, _, error = halved(op, points)
    # Rounding them to fp16 once is off by 2.4e-4.
    assert half.count("MatMul") == 8 and error < 5e-5


def test_an_image_that_is_only_rearranged_arrives_in_fp16():
    op = networks.Builder()
    x = op("Transpose", "images", perm=[0, 3, 1, 2])
    model = op.model([1, 8, 8, 3], [op("Conv", x, op.constant(np.ones((4, 3, 1, 1))))])
    assert for_gpu(Network(model, "net"), "fp16", 1).input.dtype == np.float16


def test_the_original_is_left_alone():
    network = Network(networks.convolutional(1, (32, 32)), "net")
    before = network.model.SerializeToString()
    assert for_gpu(network, "fp16", 8).input.batch is None
    assert network.model.SerializeToString() == before


def weights(op, *shape):
    return op.constant(np.random.default_rng(len(op.weights)).normal(size=shape) / 2)


def shaped(op, x, *shape):
    return op("Reshape", x, op.integers(*shape))


def tokens(op):
    return shaped(op, "images", 1, 24, 8)


def class_token(op):
    x = op("Concat", weights(op, 1, 1, 8), tokens(op), axis=1)
    x = shaped(op, op("Gemm", shaped(op, x, 25, 8), weights(op, 8, 8)), 1, 25, 8)
    return op("Gather", op("Softmax", x, axis=1), op.constant(0, "int64"), axis=1)


def attention_with_merged_heads(op):
    # A simplifier has made the Transpose to [tokens, batch, channels] a Reshape.
    x = shaped(op, shaped(op, tokens(op), 24, 1, 8), 24, 2, 4)
    queries, keys = (op("Transpose", x, perm=order) for order in ([1, 0, 2], [1, 2, 0]))
    scores = op("Add", op("MatMul", queries, keys), weights(op, 2, 24, 24))
    mixed = op("Transpose", op("MatMul", op("Softmax", scores), queries), perm=[1, 0, 2])
    return op("Add", shaped(op, mixed, 1, 24, 8), tokens(op))


def windows(op):
    first = op("Slice", tokens(op), op.integers(0, 0), op.integers(1, 1), op.integers(0, 1))
    repeated = op("Tile", first, op.integers(4, 1, 1))
    x = op("Concat", repeated, shaped(op, "images", 4, 6, 8), axis=1)
    return shaped(op, op("CumSum", x, op.constant(1, "int64")), 1, 28, 8)


def best_tokens(op):
    scores = op("ReduceMax", tokens(op), axes=[2], keepdims=0)
    return op("TopK", scores, op.integers(5), outputs=2)[1]


def picked_from_a_flat_table(op):
    rows = op("Sub", shaped(op, best_tokens(op), 5), op.integers(24))
    picked = shaped(op, op("Gather", shaped(op, "images", 24, 8), rows), 1, 5, 8)
    return op("Add", picked, op("Gather", weights(op, 1, 24, 8), rows, axis=1))


def strided(op):
    return op("Gather", shaped(op, "images", -1), op.constant([[[5, 0], [-1, 70]]], "int64"))


def picked_by_coordinates(op):
    zeros = op.constant(np.zeros((1, 5, 1)), "int64")
    places = op("Concat", zeros, shaped(op, best_tokens(op), 1, 5, 1), axis=2)
    return op("GatherND", tokens(op), places)


def assigned_to_a_slice(op):
    places = op.constant([[[0, 3], [0, -1]]], "int64")
    return op("ScatterND", tokens(op), places, weights(op, 1, 2, 8))


def image_by_image(op):
    x = op("Sub", op("Squeeze", "images", op.integers(0)), weights(op, 3, 1, 1))
    x = op("Unsqueeze", op("Pad", x, op.integers(0, 1, 0, 0, 1, 1)), op.integers(0))
    sizes = op("Concat", op("Shape", x, end=2), op.integers(5, 5), axis=0)
    return op("Resize", op("Conv", x, weights(op, 3, 3, 1, 1)), "", "", sizes, mode="linear")


def recurrent(op):
    x, state = op("Transpose", tokens(op), perm=[1, 0, 2]), weights(op, 1, 1, 3)
    layer = weights(op, 1, 12, 8), weights(op, 1, 12, 3), "", "", state, state
    x = op("Squeeze", op("LSTM", x, *layer, hidden_size=3), op.integers(1))
    return op("Einsum", x, weights(op, 3, 5), equation="tbc,ck->btk")


FOR_ONE_IMAGE = [
    class_token,
    attention_with_merged_heads,
    windows,
    picked_from_a_flat_table,
    strided,
    picked_by_coordinates,
    assigned_to_a_slice,
    image_by_image,
    recurrent,
]


@pytest.mark.parametrize("case", FOR_ONE_IMAGE)
def test_a_batch_that_the_export_wrote_everywhere_is_freed(case):
    op = networks.Builder()
    network = Network(op.model([1, 3, 8, 8], [case(op)]), "net")
    images = np.random.default_rng(1).normal(size=(4, 3, 8, 8)).astype("f4")
    freed = for_gpu(network, "fp32", 4)
    assert freed.input.batch is None
    [found] = cpu_session(freed.model, 1).run(None, {"images": images})
    for row, image in zip(found, images, strict=True):
        [[expected]] = cpu_session(network.model, 1).run(None, {"images": image[None]})
        np.testing.assert_allclose(row, expected, atol=1e-5)


def test_freed_batches_are_captured_on_a_gpu(torch_on_gpu):
    op = networks.Builder()
    network = Network(op.model([1, 3, 8, 8], [case(op) for case in FOR_ONE_IMAGE]), "net")
    images, device = network.input.noise(4), open_device(torch_on_gpu["device"])
    with device.activate():
        engine = create_engine("torch", network, EngineOptions(*[(3, 8, 8)] * 3, 4), device)
        found = run_from_host(engine, images, device.stream())
    assert (engine.batch_sizes[-1], engine.precision) == (4, "fp16")
    for row, image in enumerate(images):
        expected = cpu_session(network.model, 1).run(None, {"images": image[None]})
        for ours, [theirs] in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours[row], theirs, atol=0.02)


def test_a_batch_is_freed_where_the_sides_are_free_too():
    op = networks.Builder()
    model = op.model([1, 3, "height", "width"], [shaped(op, "images", 1, 3, -1)])
    assert for_gpu(Network(model, "net"), "fp32", 4).input.batch is None


def test_the_batch_of_an_export_in_fp16_is_freed():
    op = networks.Builder()
    x = op("Mul", op("Cast", tokens(op), to=TensorProto.FLOAT16), op.constant(1.37, "f2"))
    model = op.model([1, 3, 8, 8], [op("Cast", x, to=TensorProto.FLOAT)])
    assert for_gpu(Network(model, "net"), "fp16", 4).input.batch is None


@pytest.mark.parametrize("picks", [False, True])
def test_a_batch_stays_fixed_if_rows_would_mix(picks, caplog):
    op = networks.Builder()
    x = op("Sub", "images", op("ReduceMean", "images"))
    model = op.model(
        [1, 3, 320, 320], [op("TopK", x, op.integers(3), outputs=2)[0] if picks else x]
    )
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
