"""ONNX Runtime's providers by name, of which OpenVINO's runs for real on the CPU.

Its plugin serves only Intel's CPUs, and the build that has it built in replaces onnxruntime. So
tests/system/test_openvino.py runs every OpenVINO test in a process that uses that build.
"""

import json
import re
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import videoinfer as vi
from tests.support import networks
from tests.support.jobs import command
from videoinfer.engines import EngineChoice, providers, registered_engines
from videoinfer.engines.onnxruntime import cpu_session
from videoinfer.engines.providers import discovery
from videoinfer.models import hub

on_openvino = pytest.mark.parametrize("backend", ["cpu-openvino"], indirect=True)


@pytest.fixture
def pretend(monkeypatch):
    """Says which providers are built in and which are plugins."""

    def install(built_in=(), packages=()):
        monkeypatch.setattr(discovery, "_built_in", lambda: ["Azure", *built_in, "CPU"])
        monkeypatch.setattr(discovery, "installed_plugins", lambda: dict.fromkeys(packages))

    return install


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("torch", EngineChoice("torch")),
        ("onnxruntime:cpuExecutionProvider", EngineChoice("onnxruntime")),
        ("ONNXRuntime:cudaexecutionprovider", EngineChoice("onnxruntime", "cuda")),
        (
            'onnxruntime:X,device_type=AUTO:GPU,CPU,allow_cpu_nodes=True,c={"a":"b=1","d":2}',
            EngineChoice(
                "onnxruntime", "X", {"device_type": "AUTO:GPU,CPU", "c": '{"a":"b=1","d":2}'}, True
            ),
        ),
    ],
)
def test_engine_strings(text, expected):
    assert EngineChoice.parse(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("torch:CUDA", "not one of auto"),
        ("onnxruntime:", "no provider's name"),
        ("onnxruntime:X,NPU", "no provider's name"),
        ("onnxruntime:X,a=1,a=2", "exactly one value"),
        ("onnxruntime:X,a=", "exactly one value"),
        ("onnxruntime:X,allow_cpu_nodes=3", "true or false"),
        ("onnxruntime:X,cache_dir=/tmp/c,device-type=NPU", "'device-type' is no option"),
        ("onnxruntime:X,cache_dir=/tmp/c,device_type:NPU", "has no value"),
        ("onnxruntime:X,device_type=CPU,allow_cpu_nodes", "no value.*allow_cpu_nodes=true"),
        ("onnxruntime:OpenVINO,device_type=VPU", "is CPU, GPU or NPU.*'VPU'"),
        ("onnxruntime:OpenVINO,device_type=GPU,CPU", "as in AUTO:GPU,CPU"),
        ("onnxruntime:CPU,a=1", "has no option a"),
    ],
)
def test_a_malformed_string_is_refused_as_a_setting(text, message):
    with pytest.raises(vi.SettingsError, match=f"^m.onnx: .*{message}"):
        vi.model("m.onnx", engine=text)


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("cuda", "onnxruntime-gpu"),
        ("VitisAI", "Ryzen AI Software"),
        ("OpenVINO", "pip install onnxruntime-ep-openvino"),
        ("OpenVIN0", "did you mean 'OpenVINO'"),
    ],
    ids=range(4),
)
def test_an_absent_provider_gives_one_message_with_the_fix(pretend, shapes_model, name, fix):
    pretend()
    outcome = command("build", shapes_model, "--device", "cpu", "--engine", f"onnxruntime:{name}")
    assert outcome.exit_code == 2 and fix in outcome.output and outcome.output.count("\n") == 1


def test_the_choices_have_what_is_present_and_what_is_common(pretend):
    pretend(["Dnnl", "CUDA"], ["WebGpu"])
    names = ["OpenVINO", "VitisAI", "CUDA", "Dnnl", "WebGpu"]
    assert [name for engine in registered_engines() for name in engine.choices()] == [
        *("onnxruntime", "tensorrt", "torch", "migraphx"),
        *(f"onnxruntime:{name}" for name in names),
    ]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_left_out_is_an_error(pretend, shapes_model):
    pretend(["Dnnl"])
    with pytest.raises(vi.DeviceError, match="the Dnnl provider did not start"):
        vi.Model(shapes_model, device="cpu", engine="onnxruntime:Dnnl")


def test_vitis_gets_checked_options_and_a_key_for_each_shape(
    pretend, shapes_model, monkeypatch, caplog
):
    pretend(["VitisAI"])
    with pytest.raises(vi.SettingsError, match=r"config_file is absent\.json"):
        vi.Model(shapes_model, device="cpu", engine="onnxruntime:VitisAI,config_file=absent.json")
    given = {}

    def on_the_cpu(model, chosen, *_, **__):
        opened = onnxruntime.InferenceSession(model.SerializeToString())
        given[chosen.options["cache_key"]] = opened.get_inputs()[0].shape
        return opened

    monkeypatch.setattr(providers, "provider_session", on_the_cpu)
    text = "onnxruntime:vitisai,cache_key=k,cach_dir=d"
    with vi.Model(shapes_model, device="cpu", engine=text) as model:
        model.commit(np.zeros((64, 64, 3), np.uint8)).result()
    assert model.engine == "onnxruntime:VitisAI" and "did you mean 'cache_dir'" in caplog.text
    assert given == {"k-1x3x192x320": [1, 3, 192, 320], "k-1x3x320x320": [1, 3, 320, 320]}


def test_a_plugin_is_given_the_devices_that_were_named(pretend, monkeypatch):
    def device(name, mode=""):
        hardware = SimpleNamespace(type=SimpleNamespace(name=name[:3]))
        full_name = f"OpenVINOExecutionProvider{mode}"
        return SimpleNamespace(ep_name=full_name, ep_metadata={"ov_device": name}, device=hardware)

    def chosen(options):
        found = providers.find_provider(EngineChoice.parse(f"onnxruntime:OpenVINO{options}"))
        assert "device_type" not in found.options
        return found.devices

    pretend(packages=["OpenVINO"])
    offered = [device(name, mode) for mode in ("", ".AUTO") for name in ("GPU.0", "GPU.1", "CPU")]
    monkeypatch.setattr(discovery, "_register", lambda name: None)
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: offered)
    assert chosen("") == [offered[2]]
    assert chosen(",device_type=gpu") == [offered[0]]
    assert chosen(",device_type=GPU.1") == [offered[1]]
    assert chosen(",device_type=AUTO:CPU,GPU.1") == [offered[5], offered[4]]
    assert chosen(",device_type=AUTO") == offered[3:]
    for absent in ("NPU", "AUTO:NPU,CPU", "HETERO:GPU,CPU"):
        with pytest.raises(vi.DeviceError, match=r"only GPU\.0, GPU\.1, CPU"):
            chosen(f",device_type={absent}")
    with pytest.raises(vi.SettingsError, match="go in load_config"):
        chosen(",precision=FP16")
    offered.clear()
    with pytest.raises(vi.DeviceError, match=r"finds no hardware.*install onnxruntime-openvino"):
        chosen("")


def test_only_the_user_gives_a_provider_options(tmp_path, monkeypatch):
    settings = json.dumps({"engine": "onnxruntime:QNN,backend_path=theirs.so", "std": [1, 1, 1]})
    inside = networks.answering([[1.0]], metadata={"videoinfer": settings})
    beside = networks.save(networks.colour_classifier(), tmp_path / "m.onnx")
    beside.with_suffix(".json").write_text(settings)
    monkeypatch.setattr(hub, "_downloaded", lambda repository, name: tmp_path / name)
    for file in (networks.save(inside, tmp_path / "inside.onnx"), "hf:org/repo/m.onnx"):
        with pytest.raises(vi.SettingsError, match="options cannot come from"):
            vi.Model(file, device="cpu")
    with pytest.raises(vi.DeviceError, match="no QNN provider"):
        vi.Model(beside, device="cpu")
    for file in (tmp_path / "inside.onnx", "hf:org/repo/m.onnx"):
        vi.Model(file, device="cpu", engine="onnxruntime", task="embed").close()
        vi.Model(vi.model(file, engine="onnxruntime"), device="cpu", task="embed").close()


@pytest.mark.parametrize(
    ("own", "chosen", "used", "warns"),
    [
        ("auto", "onnxruntime:Dnnl", "onnxruntime:Dnnl", False),
        ("onnxruntime", "onnxruntime:Dnnl", "onnxruntime", True),
        ("onnxruntime:dnnl", "onnxruntime:Dnnl", "onnxruntime:Dnnl", False),
        ("onnxruntime:Dnnl", "auto", "onnxruntime:Dnnl", False),
    ],
)
def test_a_models_file_does_not_silently_override_the_engine(
    pretend, monkeypatch, tmp_path, caplog, own, chosen, used, warns
):
    pretend(["Dnnl"])
    monkeypatch.setattr(
        providers, "provider_session", lambda model, *_, **__: cpu_session(model, 1)
    )
    path = networks.save(networks.colour_classifier(), tmp_path / "m.onnx")
    path.with_suffix(".json").write_text(json.dumps({"engine": own}))
    with vi.Model(path, device="cpu", engine=chosen) as model:
        assert model.engine == used
    assert ("overrides the chosen engine" in caplog.text) == warns


@on_openvino
@pytest.mark.parametrize("name", ["cpu", "AUTO"])
def test_a_device_may_be_named_loosely(backend, colour_model, name):
    with vi.Model(
        colour_model, device="cpu", engine=f"{backend['engine']},device_type={name}"
    ) as model:
        assert model.engine == f"onnxruntime:OpenVINO,device_type={name.upper()}"


@on_openvino
def test_an_absent_device_gives_one_message(backend, colour_model, capfd):
    outcome = command(
        "build",
        colour_model,
        "--device",
        "cpu",
        "--engine",
        f"{backend['engine']},device_type=npu.7",
    )
    assert outcome.exit_code == 2 and outcome.output.count("\n") == 1
    assert re.search(r"has no device NPU\.7 here, only .*CPU.*driver", outcome.output)
    assert capfd.readouterr().err == ""


@on_openvino
def test_the_summary_names_the_provider(backend, videos, shapes_model, tmp_path):
    flags = "--device", "cpu", "--engine", "onnxruntime:openvinoexecutionprovider,device_type=CPU"
    source = videos.folder / "gate/b.mp4"
    outcome = command("run", source, "--model", shapes_model, "--out", tmp_path, *flags)
    assert outcome.exit_code == 0, outcome.output
    summary = json.loads((tmp_path / "summary.json").read_bytes())
    assert summary["models"]["shapes"]["engine"] == "onnxruntime:OpenVINO,device_type=CPU"


@on_openvino
@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("device_type=GPU.7", "did not start|has no device GPU.7"),
        ("device_type=GPU.7,allow_cpu_nodes=true", "did not start|has no device GPU.7"),
        ("devise_type=CPU", "option.*devise_type"),
    ],
)
def test_a_wrong_option_does_not_end_on_the_cpu(backend, shapes_model, option, message):
    with pytest.raises(vi.VideoInferError, match=message):
        vi.Model(shapes_model, device="cpu", engine=f"onnxruntime:OpenVINO,{option}")


@on_openvino
def test_nodes_on_the_cpu_need_consent_and_are_never_all(backend, tmp_path, caplog):
    def load(name, options="", *, partly):
        # OpenVINO has no determinant.
        op = networks.Builder()
        output = op("Det", op("Relu", "images") if partly else "images")
        path = networks.save(op.model([1, 3, 2, 2], [output]), tmp_path / f"{name}.onnx")
        return vi.Model(path, device="cpu", task="embed", engine=backend["engine"] + options)

    with pytest.raises(vi.ModelError, match=r"1 of 2 nodes to the CPU \(Det\).*allow_cpu_nodes"):
        load("refused", partly=True)
    with load("allowed", ",allow_cpu_nodes=true", partly=True) as model:
        assert model.engine == "onnxruntime:OpenVINO,allow_cpu_nodes=true"
    assert "1 of 2 nodes to the CPU" in caplog.text
    with pytest.raises(vi.ModelError, match="takes none of its nodes"):
        load("whole", ",allow_cpu_nodes=true", partly=False)


@on_openvino
@pytest.mark.parametrize("allowed", [False, True])
def test_a_session_cannot_fall_back_later(backend, allowed):
    found = providers.find_provider(EngineChoice.parse(backend["engine"]))
    opened = providers.provider_session(networks.convolutional(), found, 1, allow_cpu_nodes=allowed)
    # What OpenVINO asks before it leaves an NPU, and what Python asks after a failed run.
    options = opened.get_session_options()
    assert options.get_session_config_entry("session.disable_cpu_ep_fallback") == "1"
    assert not opened._enable_fallback


@on_openvino
def test_a_provider_goes_through_the_check(backend, colour_model, monkeypatch):
    def spoilt(self, images, outputs):
        outputs[0][...] = np.nan

    monkeypatch.setattr(providers.ProviderEngine, "_run_on_host", spoilt)
    with pytest.raises(vi.ModelError, match=r"onnxruntime:OpenVINO engine disagrees.*Try another"):
        vi.Model(colour_model, **backend)
