"""What the MIGraphX engine must do beyond the contract of all engines."""

import json
import os
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import videoinfer as vi
from tests.conftest import ROOT
from tests.fakes.emulated_gpu import EmulatedGpu, EmulatedStream
from tests.fakes.rocm.lib import migraphx as fake
from tests.support import clips, networks
from tests.support.jobs import command
from videoinfer import engines
from videoinfer.devices import open_device
from videoinfer.devices.base import CopyCounter
from videoinfer.engines.base import EngineOptions, run_from_host
from videoinfer.engines.migraphx import MigraphxEngine, MxrEngine, library
from videoinfer.engines.network import Network

SHAPE = (2, 3, 4, 8)
OPTIONS = EngineOptions(*[SHAPE[1:]] * 3, SHAPE[0])
emulated = pytest.mark.parametrize("backend", ["emulated-migraphx"], indirect=True)
real_too = pytest.mark.parametrize("backend", ["emulated-migraphx", "gpu-migraphx"], indirect=True)


def compiled(model, path, shape=SHAPE, offload_copy=False):
    """As a user would make one."""
    migraphx, source = library.library(), networks.save(model, path.with_suffix(".source"))
    program = migraphx.parse_onnx(str(source), map_input_dims={"images": list(shape)})
    if offload_copy is not None:
        program.compile(migraphx.get_target("gpu"), offload_copy=offload_copy)
    migraphx.save(program, str(path))
    return path


def multiples(count):
    op = networks.Builder()
    return op.model(SHAPE, [op("Mul", "images", op.constant(2 + k)) for k in range(count)])


def awkward_outputs():
    """A constant, a transposed view, and a plain one."""
    op = networks.Builder()
    constant = op("Identity", op.constant([[1, 2], [3, 4]]))
    turned = op("Transpose", op("Sqrt", "images"), perm=[0, 2, 3, 1])
    return op.model(SHAPE, [constant, turned, op("Neg", "images")])


def assert_right(model, engine, device):
    stream, session = device.stream(), onnxruntime.InferenceSession(model.SerializeToString())
    for seed in range(2):
        images = np.random.default_rng(seed).random(SHAPE, np.float32)
        with device.activate():
            found = run_from_host(engine, images, stream)
        for output, expected in zip(found, session.run(None, {"images": images}), strict=True):
            np.testing.assert_allclose(output, expected, rtol=1e-4)


@real_too
@pytest.mark.parametrize(
    ("naming", "count"), [("current", 12), ("rocm6", 12), ("unnamed", 12), ("unnamed", 1)]
)
def test_outputs_are_written_in_place_and_in_order(backend, monkeypatch, naming, count):
    monkeypatch.setattr(fake, "_naming", naming)
    monkeypatch.setattr(EmulatedStream, "copy", lambda *_: pytest.fail("an output was copied"))
    device, model = open_device("hip"), multiples(count)
    engine = MigraphxEngine(Network(model, "many"), OPTIONS, device)
    assert_right(model, engine, device)
    names = [spec.name for spec in engine.output_specs(SHAPE[1:])]
    assert names == [output.name for output in model.graph.output]


@emulated
def test_the_results_outrank_the_parameters_names(backend, monkeypatch):
    monkeypatch.setattr(fake, "_naming", "reversed")
    device, model = open_device("hip"), multiples(3)
    assert_right(model, MigraphxEngine(Network(model, "many"), OPTIONS, device), device)


@emulated
def test_a_run_ends_before_another_stream_starts_one(backend):
    device = open_device("hip")
    engine = MigraphxEngine(Network(multiples(1), "one"), OPTIONS, device)
    for value, stream in enumerate([device.stream(), device.stream()]):
        images, output = engine.input_tensor(stream, SHAPE), stream.scratch("out", SHAPE, "f4")
        images.array[...] = value
        # The fake refuses the second run unless the engine has waited for the first.
        engine.run(images, [output], stream)
        assert (output.array == 2 * value).all()


@real_too
def test_constant_and_transposed_outputs_stay_on_the_gpu(backend):
    device, model = open_device("hip", CopyCounter(require_zero_copy=True)), awkward_outputs()
    assert_right(model, MigraphxEngine(Network(model, "awkward"), OPTIONS, device), device)


@real_too
def test_a_compiled_file_with_such_outputs(backend, tmp_path):
    device, model = open_device("hip"), awkward_outputs()
    assert_right(model, MxrEngine(compiled(model, tmp_path / "m.mxr"), device), device)


@emulated
def test_zero_copy_refuses_a_file_with_a_transposed_output(backend, tmp_path):
    path = compiled(awkward_outputs(), tmp_path / "m.mxr")
    with pytest.raises(vi.DeviceError, match=r"zero copy is required.*not contiguous"):
        MxrEngine(path, open_device("hip", CopyCounter(require_zero_copy=True)))


@real_too
def test_a_compiled_file_runs_short_batches_with_its_description(backend, tmp_path):
    path = compiled(networks.shapes_detector(), tmp_path / "shapes.mxr", (4, 3, 320, 320))
    path.with_suffix(".json").write_text(json.dumps({"names": list(clips.COLOURS)}))
    clip = clips.Clip()
    with vi.Model(path, device="hip") as model:
        futures = [model.commit(clip.shown(index)) for index in range(5)]
    assert model.engine == "migraphx"
    for index, future in enumerate(futures):
        clip.check_objects(future.result().objects, index)


@real_too
def test_files_that_cannot_run(backend, tmp_path):
    (tmp_path / "damaged.mxr").write_bytes(b"\xc1" * 99)
    compiled(multiples(1), tmp_path / "host.mxr", offload_copy=True)
    compiled(multiples(1), tmp_path / "parsed.mxr", offload_copy=None)
    faults = {
        "damaged": "which is damaged",
        "host": "offload_copy=False",
        "parsed": "not been comp",
    }
    for name, message in faults.items():
        with pytest.raises(vi.ModelError, match=message):
            vi.Model(tmp_path / f"{name}.mxr", device="hip")
    with pytest.raises(vi.SettingsError, match="cannot run on onnxruntime"):
        vi.Model(tmp_path / "host.mxr", device="hip", engine="onnxruntime")
    with pytest.raises(vi.DeviceError, match="needs an AMD GPU"):
        vi.Model(tmp_path / "host.mxr", device="cpu")


@real_too
def test_a_run_finds_what_build_made(backend, shapes_model, monkeypatch):
    outcome = command("build", shapes_model, "--device", "hip")
    assert outcome.stdout.endswith("ready for migraphx on hip:0\n"), outcome.output
    monkeypatch.setattr(library, "_compile", lambda *_: pytest.fail("compiled again"))
    vi.Model(shapes_model, **backend).close()


@emulated
def test_the_cache_is_keyed_on_graph_shape_library_and_gpu(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("VIDEOINFER_CACHE", str(tmp_path))
    builds = []
    monkeypatch.setattr(library, "_compile", lambda *arguments: builds.append(arguments) or b"mxr")

    def program(count=1, shape=SHAPE, architecture="gfx1100", index=0):
        device = SimpleNamespace(architecture=architecture, index=index)
        return library.cached_program(
            Network(multiples(count), "net"), shape, device, OPTIONS.closing
        )

    paths = [program(), program(2), program(shape=(1, 3, 4, 8)), program(architecture="gfx942")]
    assert program(index=1) == paths[0]
    monkeypatch.setattr(fake, "__version__", "99")
    paths.append(program())
    monkeypatch.setenv("MIGRAPHX_DISABLE_MLIR", "1")
    paths.append(program())
    assert len(set(paths)) == len(builds) == 6


@emulated
@pytest.mark.parametrize(("visible", "expected"), [("", "1"), ("4, 6", "6")])
def test_another_process_compiles_on_our_gpu(backend, monkeypatch, tmp_path, visible, expected):
    monkeypatch.setenv("VIDEOINFER_CACHE", str(tmp_path))
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", visible)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(EmulatedGpu, "index", 1)
    path = library.cached_program(
        Network(multiples(1), "net"), SHAPE, open_device("hip"), OPTIONS.closing
    )
    saved = fake.load(str(path))._saved
    assert saved["gpus"] == expected and saved["process"] != os.getpid()


@emulated
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crashes the compiler", "its compiler crashed (Killed): Memory access fault"),
        ("has an unknown operator", "compile it: parse_graph: Unknown operator: Det."),
    ],
)
def test_a_failed_compilation_is_one_error(backend, monkeypatch, tmp_path, fault, message):
    monkeypatch.setenv("VIDEOINFER_CACHE", str(tmp_path / "cache"))
    model = networks.colour_classifier()
    model.doc_string = fault
    path = networks.save(model, tmp_path / "m.onnx")
    outcome = command("build", path, "--device", "hip", "--engine", "migraphx")
    assert outcome.exit_code == 2 and message in outcome.output.splitlines()[-1]
    assert "Traceback" not in outcome.output and not (tmp_path / "cache/migraphx").exists()


@pytest.fixture
def rocm(monkeypatch, tmp_path):
    """A ROCm whose folder of MIGraphX's libraries is there, but no binding for this Python."""
    (tmp_path / "lib" / "migraphx").mkdir(parents=True)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "migraphx", None)


@emulated
@pytest.mark.parametrize(
    ("device", "engine", "message"),
    [
        ("hip", "tensorrt", "needs an NVIDIA GPU"),
        ("cuda", "migraphx", "needs an AMD GPU"),
        ("cpu", "migraphx", "needs an AMD GPU"),
        ("hip", "migraphx", "sudo apt install migraphx"),
        ("hip", "torch", "whl/rocm"),
        ("hip", "auto", "neither migraphx nor torch"),
    ],
)
def test_what_is_absent_gives_one_message(
    backend, rocm, shapes_model, monkeypatch, device, engine, message
):
    monkeypatch.setattr("videoinfer.engines.torch.has_rocm_torch", lambda: False)
    outcome = command("build", shapes_model, "--device", device, "--engine", engine)
    assert outcome.exit_code == 2 and message in outcome.output and outcome.output.count("\n") == 1


@emulated
def test_auto_tries_migraphx_and_then_torch_for_rocm(backend, monkeypatch, tmp_path):
    torch = SimpleNamespace(origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr("videoinfer.devices.platforms.find_spec", lambda _: torch)
    for version, expected in [("7.0", ["migraphx", "torch"]), (None, ["migraphx"])]:
        (tmp_path / "version.py").write_text(f"hip = {version!r}")
        assert engines.engine_candidates("auto", open_device("hip")) == expected


def test_the_binding_is_found_in_rocm_and_a_namesake_is_not_taken(rocm, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(ROOT / "tests/fakes/rocm"))
    assert library.installed_migraphx() and library.library().__file__ == fake.__file__
    del sys.modules["migraphx"]
    (tmp_path / "migraphx.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(vi.DeviceError, match="is not AMD's MIGraphX; run: pip uninstall"):
        library.library()
