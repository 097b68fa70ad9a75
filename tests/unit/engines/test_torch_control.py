"""Branches and shapes that depend on values, in the torch engine, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.support import networks
from videoinfer import ModelError
from videoinfer.devices import open_device
from videoinfer.engines import create_engine
from videoinfer.engines.base import EngineOptions, run_from_host
from videoinfer.engines.network import Network
from videoinfer.engines.onnxruntime import cpu_session
from videoinfer.engines.rewrites import for_gpu

pytest.importorskip("torch")

SHAPE = (1, 3, 32, 48)
random = np.random.default_rng(0)


def either(op, condition, *branches):
    """Both branches use the same names, and read values from around them."""
    graphs = []
    for make in branches:
        inner = networks.Builder()
        inner.nodes, inner.weights = [None] * 100, [None] * 100
        result = helper.make_tensor_value_info(make(inner), TensorProto.FLOAT, None)
        graphs.append(helper.make_graph(inner.nodes[100:], "if", [], [result], inner.weights[100:]))
    return op("If", condition, then_branch=graphs[0], else_branch=graphs[1])


def padded(op, x, count):
    flat = op("Reshape", op("Cast", x, to=TensorProto.FLOAT), op.integers(1, -1))
    longer = op("Concat", flat, op.constant(np.full((1, count), -1)), axis=1)
    return op("Slice", longer, op.integers(0), op.integers(count), op.integers(1))


def two_stages(op, **nms):
    """Proposals by a threshold and NMS, and a crop of each, as an R-CNN makes them."""
    table = op("Reshape", "images", op.integers(-1, 4))
    corners, sides = op("Split", table, op.integers(2, 2), outputs=2, axis=1)
    boxes = op("Mul", op("Concat", corners, op("Add", corners, sides), axis=1), op.constant(20))
    scores = op("Transpose", sides)
    passed = op("NonZero", op("Greater", op("ReduceMax", sides, axes=[1]), op.constant(0.1)))
    passed = op("Gather", passed, op.constant(0, "int64"))
    boxes, scores = op("Gather", boxes, passed), op("Gather", scores, passed, axis=1)
    batched = [op("Unsqueeze", each, op.integers(0)) for each in (boxes, scores)]
    limits = op.integers(200), op.constant([0.5]), op.constant([0.02])
    kept = op("NonMaxSuppression", *batched, *limits, **nms)
    rows, images = (op("Gather", kept, op.constant(i, "int64"), axis=1) for i in (2, 0))
    features = op("Conv", "images", op.constant(random.normal(size=(8, 3, 1, 1))))
    crops = op("RoiAlign", features, op("Gather", boxes, rows), images, output_width=2)
    return [padded(op, kept, 1200), padded(op, crops, 6400)]


def check(model, backend, batches, tolerance=1e-4, precision="fp32"):
    """Gives the engine."""
    device, network = open_device(backend["device"]), Network(model, "net")
    options = EngineOptions(*[batches[0].shape[1:]] * 3, batch_size=1, precision=precision)
    with device.activate():
        engine, stream = create_engine("torch", network, options, device), device.stream()
        for images in batches:
            expected = cpu_session(model, 1).run(None, {"images": images})
            for ours, theirs in zip(run_from_host(engine, images, stream), expected, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=tolerance)
    return engine


def pictures(*levels, shape=SHAPE):
    return [random.random(shape, "f4") * level for level in levels]


@pytest.mark.parametrize("centres", [0, 1])
def test_each_picture_has_its_own_number_of_objects(centres):
    op = networks.Builder()
    model = op.model(SHAPE, two_stages(op, center_point_box=centres))
    check(model, {"device": "cpu"}, pictures(1, 0.11, 0, 1))


def test_such_a_graph_runs_on_a_gpu_uncaptured(torch_on_gpu):
    op = networks.Builder()
    engine = check(op.model(SHAPE, two_stages(op)), torch_on_gpu, pictures(1, 0.11, 0, 1), 1e-2)
    assert not engine.captures_each_batch


def test_the_pixels_can_choose_a_branch():
    op = networks.Builder()
    is_bright = op("Greater", op("ReduceMean", "images", keepdims=0), op.constant(0.3))
    scaled = (lambda op, k=k: op("Mul", "images", op.constant(k)) for k in (2, 3))
    model = op.model(SHAPE, [either(op, is_bright, *scaled)])
    check(model, {"device": "cpu"}, pictures(1, 0.1, 1))


def test_a_branch_that_the_shape_chooses_is_captured(torch_on_gpu):
    op = networks.Builder()
    x = op("Conv", "images", op.constant(random.normal(size=(8, 3, 1, 1))))
    target, gate = op.integers(0, -1), op("Sigmoid", x)
    is_wide = op("Greater", op("Shape", x, start=3), op.integers(40))
    chosen = either(
        op,
        is_wide,
        lambda op: op("Reshape", op("Add", x, gate), target),
        lambda op: op("Flatten", op("Sub", x, op.constant(3))),
    )
    places = op("NonZero", op.constant([0, 1, 1], bool))
    results = [chosen, op("Mul", x, gate), op("Gather", x, places, axis=1)]
    batches = [*pictures(1), *pictures(1, shape=(1, 3, 32, 32))]
    model = op.model([1, 3, 32, "width"], results)
    assert check(model, torch_on_gpu, batches, 1e-2).captures_each_batch


def test_the_layers_around_a_branch_run_in_fp16(torch_on_gpu):
    op = networks.Builder()
    x = op("Identity", op("Conv", "images", op.constant(random.normal(size=(8, 3, 1, 1)))))
    gain, is_wide = op.constant(0.5), op("Greater", op("Shape", x, start=3), op.integers(40))
    chosen = either(op, is_wide, lambda op: op("Mul", x, gain), lambda op: op("Add", x, gain))
    y = op("Conv", op("Mul", chosen, gain), op.constant(random.normal(size=(8, 8, 1, 1))))
    batches = [*pictures(1), *pictures(1, shape=(1, 3, 32, 32))]
    model = op.model([1, 3, 32, "width"], [y])
    assert check(model, torch_on_gpu, batches, 2e-2, "fp16").precision == "fp16"
    halved = for_gpu(Network(model, "net"), "fp16", 1).model
    onnx.shape_inference.infer_shapes(halved, check_type=True, strict_mode=True)


def test_a_loop_ends_by_its_count_or_by_the_pixels(torch_on_gpu):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        net (float[1, 3, 32, 48] images) => (float[1, 3, 32, 48] y, float[1, 3, 32, 48] z)
        <int64 most = {6}, float limit = {2.0}> {
            mean = ReduceMean <keepdims = 0> (images)
            start = Less(mean, limit)
            negative = Neg(images)
            y, z = Loop <body = body (int64 i, bool go, float[] a, float[] b)
                    => (bool more, float[] sum, float[] same) {
                same = Identity(a)
                step = Cast <to = 1> (i)
                scaled = Mul(images, step)
                sum = Add(b, scaled)
                reached = ReduceMean <keepdims = 0> (sum)
                more = Less(reached, limit)
            }> (most, start, images, negative)
        }
    """)
    check(model, torch_on_gpu, pictures(1, 0.1, 9, 2))


def test_an_output_whose_size_follows_the_pixels_is_refused():
    op = networks.Builder()
    is_dark = op("Less", flat := op("Reshape", "images", op.integers(-1)), op.constant(0.5))
    model = op.model(SHAPE, [op("Unsqueeze", op("Compress", flat, is_dark), op.integers(0))])
    with pytest.raises(ModelError, match="changes its size with the image"):
        check(model, {"device": "cpu"}, pictures(1))


def test_an_operator_in_a_branch_is_named():
    op = networks.Builder()
    branches = (lambda op, kind=kind: op(kind, "images") for kind in ("Relu", "Hardmax"))
    model = op.model(SHAPE, [either(op, op.constant(True, bool), *branches)])
    with pytest.raises(ModelError, match="operator Hardmax"):
        check(model, {"device": "cpu"}, pictures(1))


def test_local_functions_are_inlined(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "own": 1]>
        net (float[1, 3, 32, 48] images) => (float[1, 3, 32, 48] y) { y = own.Twice(images) }
        <domain: "own", opset_import: ["": 17]>
        Twice (x) => (y) { two = Constant <value_float: float = 2.0> () y = Mul(x, two) }
    """)
    loaded = Network.load(networks.save(model, tmp_path / "net.onnx"))
    check(loaded.model, {"device": "cpu"}, pictures(1))


def test_outputs_that_nothing_reads_are_dropped(tmp_path):
    op = networks.Builder()
    pooled, _ = op("MaxPool", "images", kernel_shape=[2, 2], outputs=2)
    normalised, *_ = op("LayerNormalization", pooled, op.constant(np.ones(47)), outputs=3)
    loaded = Network.load(networks.save(op.model(SHAPE, [normalised]), tmp_path / "net.onnx"))
    check(loaded.model, {"device": "cpu"}, pictures(1))
