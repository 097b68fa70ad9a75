"""Real TensorRT-RTX builds, the caches, contexts and CUDA graphs, and built engine files."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

import videoinfer as vi
from tests.fakes.emulated_gpu import EmulatedGpu, EmulatedStream
from tests.fakes.tensorrt import use_fake
from tests.support import clips, networks
from videoinfer.cli import app
from videoinfer.engines.base import EngineOptions
from videoinfer.engines.compiler_process import CompilerProcess
from videoinfer.engines.network import Network
from videoinfer.engines.tensorrt import build, library

pytestmark = pytest.mark.usefixtures("emulated_tensorrt")
OPTIONS = {"smallest": (3, 32, 32), "default": (3, 32, 64), "largest": (3, 64, 64), "batch_size": 4}
COLOURS = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200)}


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("VIDEOINFER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fake():
    from tests.fakes.tensorrt import common

    return common


def plan_of(model, gpu=None, **options):
    options = EngineOptions(**OPTIONS | options)
    return build.cached_plan(Network(model, "net"), options, gpu or EmulatedGpu())


def damage(folder):
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-1])


def build_command(*arguments):
    return CliRunner().invoke(app, ["build", *map(str, arguments)])


def built_path(model):
    outcome = build_command(model, "--compute-capability", "8.9")
    assert outcome.exit_code == 0, outcome.output
    return outcome.stdout.partition(": built ")[2].strip()


@pytest.mark.parametrize("edition", ["rtx", "standard"])
def test_the_fakes_have_only_what_the_real_bindings_have(edition, monkeypatch, fake):
    module = use_fake(monkeypatch, edition)
    classes = [each for each in vars(module).values() if getattr(each, "__mro__", None)]
    assert len(classes) >= 7
    for each in classes:
        real = getattr(fake.trt, each.__name__)
        for name in (name for name in dir(each) if not name.startswith("_")):
            signature, method = getattr(real, name).__doc__, getattr(each, name)
            if code := getattr(method, "__code__", None):
                for parameter in code.co_varnames[1 : code.co_argcount]:
                    assert f"{parameter}: " in signature, (name, parameter)


def test_the_cache_is_keyed_on_model_settings_library_and_gpu(monkeypatch, cache):
    builds = []
    monkeypatch.setattr(build, "_build", lambda *given: builds.append(given) or {"plan": b"plan"})

    def plan(seed=0, capability="8.9", name="A", **options):
        gpu = EmulatedGpu()
        gpu.architecture, gpu.description = capability, name
        return plan_of(networks.convolutional(seed=seed), gpu, **options)

    paths = [
        plan(),
        plan(seed=1),
        plan(batch_size=8),
        plan(precision="fp32"),
        plan(capability="8.6"),
    ]
    assert plan(name="B") == plan() == plan_of(networks.convolutional(), "8.9") == paths[0]
    standard = use_fake(monkeypatch, "standard")
    paths += [plan(name="A"), plan(name="B")]
    monkeypatch.setattr(standard, "__version__", "99")
    paths.append(plan())
    assert len(set(paths)) == len(builds) == 8
    assert {path for path in (cache / "tensorrt").rglob("*") if path.is_file()} == set(paths)


def test_builds_in_other_processes_share_their_timings(monkeypatch, cache, fake):
    use_fake(monkeypatch, "standard")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, 6")
    monkeypatch.setattr(EmulatedGpu, "index", 1)

    def built(seed):
        return fake.built_of(plan_of(networks.convolutional(seed=seed)).read_bytes())

    with ThreadPoolExecutor(2) as threads:
        warm, cold = sorted(threads.map(built, range(2)), key=lambda each: each["timed"])
    assert cold["timed"] and not warm["timed"]
    assert cold["gpus"] == "6" and cold["process"] != os.getpid()
    damage(cache / "memo")
    assert built(2)["timed"] == cold["timed"]
    monkeypatch.setenv("STAND_IN_DRIVER", "590")
    assert built(3)["timed"] == cold["timed"]


def test_rtx_compiles_once_for_an_architecture(cache, tmp_path, monkeypatch):
    rtx = use_fake(monkeypatch, "rtx")

    def compiled(seed):
        rtx.compiled.clear()
        model = networks.convolutional(sides=(32, 32), seed=seed)
        vi.Model(networks.save(model, tmp_path / f"{seed}.onnx"), task="raw", batch_size=2).close()
        return list(rtx.compiled)

    assert [compiled(0), compiled(0), compiled(1)] == [[(2, 3, 32, 32)], [], []]
    damage(cache / "memo")
    assert [compiled(0), compiled(0)] == [[(2, 3, 32, 32)], []]


def test_a_refusal_names_the_operator_and_is_not_waited_for_again(cache, monkeypatch):
    op = networks.Builder()
    found = op("Cast", op("NonZero", "images"), to=onnx.TensorProto.FLOAT)
    model = op.model(["batch", 3, "height", "width"], [op("ReduceMax", found)])
    for _ in range(2):
        with pytest.raises(vi.ModelError, match=r"RTX cannot build it: it lacks .* NonZero$"):
            plan_of(model)
        monkeypatch.setattr(CompilerProcess, "run", lambda *_, **__: pytest.fail("tried again"))
    assert not (cache / "tensorrt").exists()


def test_a_crash_of_the_builder_is_an_error(cache):
    model = networks.convolutional()
    model.doc_string = "crashes the compiler"
    with pytest.raises(vi.ModelError, match=r"its compiler crashed \(Killed\)"):
        plan_of(model)
    assert not (cache / "tensorrt").exists() and not (cache / "memo").exists()


@pytest.mark.parametrize(
    ("edition", "peculiarity"), [("rtx", ""), ("standard", ""), ("standard", "cannot be captured")]
)
def test_batches_are_padded_to_a_few_warm_graphs(edition, peculiarity, monkeypatch, tmp_path, fake):
    use_fake(monkeypatch, edition)
    network = networks.colour_classifier()
    network.doc_string = peculiarity
    with vi.Model(networks.save(network, tmp_path / "net.onnx"), batch_size=20) as model:
        [loaded] = model._graph.models.values()
        assert loaded.engine.batch_sizes == [1, 4, 8, 16, 20]
        model._store.warm_up([loaded])
        late = ["set_input_shape", "set_tensor_address"] + ["execute_async_v3"] * (not peculiarity)
        for name in late:
            monkeypatch.setattr(fake.IExecutionContext, name, None)
        monkeypatch.setattr(EmulatedStream, "_capture_graph", None)
        for count in (1, 3, 40, 7, 1):
            names = [list(COLOURS)[(count + index) % 3] for index in range(count)]
            futures = [model.commit(np.full((16, 16, 3), COLOURS[n], np.uint8)) for n in names]
            assert [future.result().attributes["net"]["label"] for future in futures] == names


def test_an_output_without_the_batch_is_refused(tmp_path):
    op = networks.Builder()
    model = op.model(["batch", 3, 8, 8], [op("ReduceMax", "images", axes=[0])], {"task": "raw"})
    with pytest.raises(vi.ModelError, match=r"is \[1, 3, 8, 8\] for a batch of 4"):
        vi.Model(networks.save(model, tmp_path / "net.onnx"), engine="tensorrt", batch_size=4)


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 131), ("int8", -20), ("int8", 0)])
def test_quantisation_is_kept_or_written_out_exactly(dtype, zero, fake, caplog):
    op, random = networks.Builder(), np.random.default_rng(0)

    def rounded(x, scale):
        steps = op.constant(scale), op.constant(zero, dtype)
        return op("DequantizeLinear", op("QuantizeLinear", x, *steps), *steps)

    def stored(values, kind, scales):
        steps = op.constant(scales), op.constant(np.zeros(4), kind)
        return op("DequantizeLinear", op.constant(values, kind), *steps, axis=0)

    scales = 2.0 ** -np.arange(6, 10)
    weights = stored(random.integers(-127, 128, (4, 3, 1, 1)), "int8", scales)
    bias = stored(random.integers(-999, 999, 4), "int32", scales / 64)
    result = rounded(op("Conv", rounded("images", 1 / 64), weights, bias), 1 / 32)
    model = op.model(["batch", 3, "height", "width"], [result])
    rewritten = fake.built_of(plan_of(model).read_bytes())["onnx"]

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    images = {"images": random.normal(0, 2, (2, 3, 32, 32)).astype("f4")}
    found, expected = (
        onnxruntime.InferenceSession(each, options).run(None, images)
        for each in (rewritten, model.SerializeToString())
    )
    np.testing.assert_array_equal(found, expected)
    assert (b"QuantizeLinear" in rewritten) == (zero == 0) == ("symmetric" not in caplog.text)


def test_layer_norm_stays_fp32_between_halved_layers(fake):
    op = networks.Builder()
    weights = op.constant(np.ones((3, 3, 1, 1)))
    x = op("Transpose", op("Conv", "images", weights), perm=[0, 2, 3, 1])
    x = op("LayerNormalization", x, op.constant(np.ones(3)), op.constant(np.zeros(3)))
    model = op.model(["batch", 3, "height", "width"], [op("MatMul", x, op.constant(np.eye(3)))])
    built = onnx.load_from_string(fake.built_of(plan_of(model).read_bytes())["onnx"])
    graph = onnx.shape_inference.infer_shapes(built).graph
    types = {each.name: each.type.tensor_type.elem_type for each in graph.value_info}
    inputs = {node.op_type: types.get(node.input[0]) for node in graph.node}
    assert inputs["LayerNormalization"] == onnx.TensorProto.FLOAT
    assert inputs["MatMul"] == onnx.TensorProto.FLOAT16


def test_outputs_keep_the_order_of_the_onnx_file(tmp_path, monkeypatch, fake):
    monkeypatch.setattr(fake.ICudaEngine, "get_tensor_name", lambda self, i: [*self._tensors][~i])
    path = networks.save(networks.convolutional(sides=(32, 32)), tmp_path / "net.onnx")
    with vi.Model(path, engine="tensorrt", task="raw", batch_size=2) as model:
        found = model.commit(np.zeros((32, 32, 3), np.uint8)).result().attributes["net"]["tensors"]
    assert [np.shape(each) for each in found.values()] == [(6, 64), (6, 8, 8)]


def test_bytes_may_be_reordered_before_their_cast(tmp_path):
    op = networks.Builder()
    flipped = op(
        "Gather", op("Transpose", "images", perm=[0, 3, 1, 2]), op.integers(2, 1, 0), axis=1
    )
    model = op.model(["batch", 8, 8, 3], [op("Cast", flipped, to=1)], {"videoinfer": "{}"})
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    image = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    path = networks.save(model, tmp_path / "net.onnx")
    with vi.Model(path, engine="tensorrt", task="raw") as loaded:
        [found] = loaded.commit(image).result().attributes["net"]["tensors"].values()
    np.testing.assert_array_equal(found, image.transpose(2, 0, 1)[::-1])


def test_an_unknown_compute_capability_lists_the_known(shapes_model):
    outcome = build_command(shapes_model, "--compute-capability", "9.0")
    assert outcome.exit_code == 2 and "8.6, 8.9" in outcome.output


def test_a_run_finds_what_build_made(shapes_model, monkeypatch):
    built_path(shapes_model)
    monkeypatch.setattr(build, "_build", lambda *_: pytest.fail("built again"))
    outcome = build_command(shapes_model)
    assert outcome.stdout.endswith("ready for tensorrt on cuda:0\n")


@pytest.mark.parametrize("form", ["beside", "ultralytics"])
def test_a_built_engine_file_runs(shapes_model, tmp_path, form):
    engine = tmp_path / "shapes.engine"
    shutil.copy(built_path(shapes_model), engine)
    if form == "beside":
        engine.with_suffix(".json").write_text(
            json.dumps({"names": list(clips.COLOURS), "size": 320})
        )
    else:
        header = json.dumps({"names": dict(enumerate(clips.COLOURS)), "imgsz": [320, 320]}).encode()
        engine.write_bytes(len(header).to_bytes(4, "little") + header + engine.read_bytes())
    with vi.Model(engine) as model:
        clip = clips.Clip()
        clip.check_objects(model.commit(clip.shown(0)).result().objects, 0)


@pytest.mark.parametrize(
    ("limits", "size", "wide", "tall"),
    [
        ([(32, 32), (640, 640), (1280, 1280)], None, (128, 640), (640, 128)),
        ([(300, 200), (640, 640), (640, 640)], None, (320, 640), (640, 224)),
        ([(64, 64), (384, 640), (384, 640)], None, (128, 640), (384, 128)),
        ([(64, 64), (320, 320), (416, 416)], None, (128, 320), (320, 128)),
        ([(64, 64), (192, 320), (192, 320)], None, (192, 320), (192, 320)),
        ([(320, 320)] * 3, None, (320, 320), (320, 320)),
        ([(64, 64), (320, 320), (416, 416)], 416, (128, 416), (416, 128)),
        ([(64, 64), (320, 320), (416, 416)], 640, None, None),
        ([(64, 64), (320, 320), (416, 416)], 32, None, None),
    ],
)
def test_a_built_engine_gets_only_sizes_within_its_range(
    shapes_model, tmp_path, fake, limits, size, wide, tall
):
    built = fake.built_of(Path(built_path(shapes_model)).read_bytes())
    built["limits"] = [(rows, 3, *sides) for rows, sides in zip((2, 4, 6), limits, strict=True)]
    (engine := tmp_path / "shapes.engine").write_bytes(fake.plan_of(built))
    settings = {"names": list(clips.COLOURS), "head": "yolov8", "size": size}
    if not wide:
        with pytest.raises(vi.SettingsError, match=r"built for \(64, 64\) to \(416, 416\)"):
            vi.Model(engine, **settings)
        return
    with vi.Model(engine, **settings) as model:
        [loaded] = model._graph.models.values()
        assert loaded.engine.batch_sizes == [2, 4, 6]
        for sides, expected in ((100, 1000), wide), ((1000, 100), tall):
            assert loaded.description.sizes.fitting(*sides[::-1]) == expected
            assert not model.commit(np.zeros((*sides, 3), np.uint8)).result().objects


def test_an_engine_file_may_use_the_standard_plugins(tmp_path, monkeypatch, fake):
    model = networks.colour_classifier()
    model.doc_string = "uses a standard plugin"
    engine = shutil.copy(built_path(networks.save(model, tmp_path / "net.onnx")), tmp_path)
    monkeypatch.setitem(fake._state, "has_plugins", False)
    with pytest.raises(vi.ModelError, match="needs a plugin that is not loaded: Cannot find"):
        vi.Model(engine, task="raw")
    library.TensorRtLibrary(library.library().trt)
    vi.Model(engine, task="raw").close()


def test_a_damaged_engine_file(tmp_path):
    (tmp_path / "bad.plan").write_bytes(np.random.default_rng(0).bytes(999))
    with pytest.raises(
        vi.ModelError, match=r"bad\.plan, which is damaged or built for another GPU"
    ):
        vi.Model(tmp_path / "bad.plan")
    with pytest.raises(vi.DeviceError, match="needs an NVIDIA GPU"):
        vi.Model(tmp_path / "bad.plan", device="cpu")


@pytest.mark.parametrize("name", ["yolov8n", "yolov5n_raw", "yolox_nano"])
def test_pretrained_models_build(third_party, name):
    assert built_path(third_party.models / f"{name}.onnx").endswith(f"{name}.engine")
