"""Real TensorRT-RTX builds, the engine cache, and built engine files."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import videoinfer as vi
from tests.support import clips, networks
from videoinfer.cli import app
from videoinfer.engines.base import EngineOptions
from videoinfer.engines.network import Network
from videoinfer.engines.tensorrt import library

pytestmark = pytest.mark.usefixtures("emulated_tensorrt")
OPTIONS = {"smallest": (3, 32, 32), "default": (3, 32, 64), "largest": (3, 64, 64), "batch_size": 4}


def build_command(*arguments):
    return CliRunner().invoke(app, ["build", *map(str, arguments)])


def built_path(model):
    outcome = build_command(model, "--compute-capability", "8.9")
    assert outcome.exit_code == 0, outcome.output
    return outcome.stdout.partition(": built ")[2].strip()


def test_the_fake_has_only_what_the_real_bindings_have():
    from tests.fakes import tensorrt as fake

    for name in ("Runtime", "ICudaEngine", "IExecutionContext"):
        members = {member for member in vars(getattr(fake, name)) if not member.startswith("_")}
        assert members and members <= set(dir(getattr(fake.trt, name)))


def test_the_cache_is_keyed_on_model_settings_library_and_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("VIDEOINFER_CACHE", str(tmp_path))
    builds = []
    monkeypatch.setattr(library, "_build", lambda *arguments: builds.append(arguments) or b"plan")

    def plan(seed=0, capability="8.9", gpu="A", **options):
        network = Network(networks.convolutional(seed=seed), "net")
        return library.cached_plan(network, EngineOptions(**OPTIONS | options), capability, gpu)

    paths = [
        plan(),
        plan(seed=1),
        plan(batch_size=8),
        plan(precision="fp32"),
        plan(capability="8.6"),
    ]
    assert plan(gpu="B") == plan() == paths[0]
    monkeypatch.setattr(library.library(), "is_rtx", False)
    paths += [plan(gpu="A"), plan(gpu="B")]
    monkeypatch.setattr(library.library().trt, "__version__", "99")
    paths.append(plan())
    assert len(set(paths)) == len(builds) == 8
    assert {path for path in (tmp_path / "tensorrt").rglob("*") if path.is_file()} == set(paths)


def test_a_failed_build_says_why_and_caches_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("VIDEOINFER_CACHE", str(tmp_path / "cache"))
    op = networks.Builder()
    network = Network(op.model([1, 3, 8, 8], [op("Det", "images")]), "odd")
    with pytest.raises(vi.ModelError, match=r"(?s)TensorRT cannot read it.*Det"):
        library.cached_plan(network, EngineOptions(*[(3, 8, 8)] * 3, 1), "8.9", None)
    assert not (tmp_path / "cache/tensorrt").exists()


def test_an_unknown_compute_capability_lists_the_known(shapes_model):
    outcome = build_command(shapes_model, "--compute-capability", "9.0")
    assert outcome.exit_code == 2 and "8.6, 8.9" in outcome.output


def test_a_run_finds_what_build_made(shapes_model, monkeypatch):
    built_path(shapes_model)
    monkeypatch.setattr(library, "_build", lambda *_: pytest.fail("built again"))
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
