"""Devices and engines as fixtures, so that one test body runs on all that are present.

VIDEOINFER_REQUIRE_GPU=1 turns the skip of a GPU test into a failure. VIDEOINFER_TEST_DATA names
the folder of third-party models and footage, by default ../shared. VIDEOINFER_TEST_ENGINE is the
engine of the backend cpu-given, such as onnxruntime:OpenVINO,device_type=NPU.
"""

import functools
import gc
import os
import platform
import shutil
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.fakes.emulated_gpu import EmulatedStream, open_emulated
from tests.fakes.rocm.lib import migraphx
from tests.support import clips, jobs, networks, projects
from videoinfer import DeviceError, devices
from videoinfer.engines import engine_candidates
from videoinfer.engines.migraphx.library import installed_migraphx
from videoinfer.engines.tensorrt import library
from videoinfer.util.threads import is_own_thread

ROOT = Path(__file__).parent.parent
TEST_DATA = Path(os.environ.get("VIDEOINFER_TEST_DATA", ROOT.parent / "shared"))
BACKENDS = [
    "cpu-given",
    "cpu-onnxruntime",
    "cpu-openvino",
    "cpu-torch",
    "emulated-migraphx",
    "emulated-onnxruntime",
    "emulated-tensorrt",
    "gpu-migraphx",
    "gpu-onnxruntime",
    "gpu-torch",
    "gpu-tensorrt",
]


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    fixtures = "backend", "each_device", "stream", "torch_on_gpu"
    kinds = [parameters.get(name, "") for name in fixtures]
    on_hardware = any(name.startswith("gpu") or name == "cpu-given" for name in kinds)
    if on_hardware or "cuda" in item.fixturenames:
        item.add_marker("gpu")


def pytest_collection_finish():
    # Tests of leaks collect often, and would walk every imported library each time.
    gc.freeze()


@functools.cache
def _platform_or_error():
    try:
        return devices.open_device(
            next(iter(devices.platforms.platforms_present()), "cuda")
        ).platform
    except DeviceError as error:
        return error


def need_gpu(platform=None):
    """Gives "cuda" or "hip". A test for one vendor is skipped on the other's GPU."""
    found = _platform_or_error()
    if isinstance(found, DeviceError):
        (pytest.fail if os.environ.get("VIDEOINFER_REQUIRE_GPU") else pytest.skip)(str(found))
    if platform not in (None, found):
        pytest.skip(f"it needs a {platform} device")
    return found


def need(condition, reason):
    """Skip on a developer's machine, but never in CI, which installs everything."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def emulate_gpus(monkeypatch):
    need(platform.system() == "Linux" and shutil.which("g++"), "emulation needs Linux and g++")
    monkeypatch.setattr(devices, "_open_gpu", open_emulated)


def _device_name(kind, monkeypatch):
    if kind == "gpu":
        return need_gpu()
    if kind == "emulated":
        emulate_gpus(monkeypatch)
    return "cpu" if kind == "cpu" else "cuda"


def _emulate_migraphx(monkeypatch):
    wait = EmulatedStream.wait

    def wait_and_tell(stream):
        wait(stream)
        migraphx._stream_waited(stream.handle)

    monkeypatch.setattr(EmulatedStream, "wait", wait_and_tell)
    monkeypatch.setitem(sys.modules, "migraphx", migraphx)


def _backend(name, monkeypatch):
    kind, engine = name.split("-")
    device = _device_name(kind, monkeypatch)
    if name == "emulated-tensorrt":
        need(find_spec("tensorrt_rtx"), "tensorrt-rtx is not installed")
        from tests.fakes.tensorrt import use_fake

        use_fake(monkeypatch, "rtx")
    elif engine == "tensorrt" and not (device == "cuda" and library.installed_tensorrt()):
        pytest.skip("it needs an NVIDIA GPU and TensorRT")
    elif name == "emulated-migraphx":
        device = "hip"
        _emulate_migraphx(monkeypatch)
    elif engine == "migraphx" and not (device == "hip" and installed_migraphx()):
        pytest.skip("it needs an AMD GPU and MIGraphX")
    elif engine == "torch":
        need(find_spec("torch"), "torch is not installed")
        if kind == "emulated":
            from tests.fakes.torch_graphs import emulate_torch_graphs

            emulate_torch_graphs(monkeypatch)
    elif engine == "given":
        if not (engine := os.environ.get("VIDEOINFER_TEST_ENGINE")):
            pytest.skip("VIDEOINFER_TEST_ENGINE is not set")
        [engine] = engine_candidates(engine, devices.open_device("cpu"))
    elif engine == "openvino":
        engine = "onnxruntime:OpenVINO"
        try:
            engine_candidates(engine, devices.open_device("cpu"))
        except DeviceError:
            pytest.skip("OpenVINO is not usable in this process: see system/test_openvino.py")
    return {"device": device, "engine": engine}


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Keyword arguments for each pair of device and engine."""
    return _backend(request.param, monkeypatch)


@pytest.fixture(params=["cpu-onnxruntime", "emulated-onnxruntime", "gpu-torch"])
def each_device(request, monkeypatch):
    """The same, with one engine for each device."""
    return _backend(request.param, monkeypatch)


@pytest.fixture
def emulated_tensorrt(monkeypatch):
    return _backend("emulated-tensorrt", monkeypatch)


@pytest.fixture(params=["emulated-torch", "gpu-torch"])
def torch_on_gpu(request, monkeypatch):
    """On a GPU that has our own kernels for layers."""
    backend = _backend(request.param, monkeypatch)
    if not request.param.startswith("emulated"):
        need_gpu("cuda")
    return backend


@pytest.fixture
def cuda(monkeypatch):
    need_gpu("cuda")
    return _backend("gpu-torch", monkeypatch)


@pytest.fixture(params=["cpu", "emulated", "gpu"])
def stream(request, monkeypatch):
    """A stream on each device, ready for use."""
    device = devices.open_device(_device_name(request.param, monkeypatch))
    with device.activate():
        yield device.stream()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VIDEOINFER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _no_threads_left():
    yield
    assert not [thread for thread in threading.enumerate() if is_own_thread(thread)]


@pytest.fixture(autouse=True)
def _no_real_time_left():
    """It would pass to every later test's processes, which would then starve one another."""
    yield
    assert sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_FIFO


@pytest.fixture
def patient(monkeypatch):
    """A busy machine costs no live frame. Waiting out another camera's timeout still would."""
    from tests.support.patience import be_patient

    be_patient(monkeypatch.setattr)


@pytest.fixture(scope="session")
def shapes_model(tmp_path_factory):
    return networks.save(
        networks.shapes_detector(), tmp_path_factory.mktemp("model") / "shapes.onnx"
    )


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """A folder of three clips of different shapes and lengths, by name."""
    folder = tmp_path_factory.mktemp("videos")
    scenes = {
        "a.mp4": clips.Clip(frames=40),
        "gate/b.mp4": clips.Clip(size=(480, 272), frames=13),
        "gate/c.MKV": clips.Clip(size=(240, 320), frames=7, container="matroska"),
    }
    for name, clip in scenes.items():
        clip.write(folder / name)
    return SimpleNamespace(folder=folder, clips=scenes)


@pytest.fixture(scope="session")
def third_party(tmp_path_factory):
    """Pretrained models and real footage, which belong to others and are not in the repository."""
    need((TEST_DATA / "models" / "unpack.py").exists(), f"no third-party test data in {TEST_DATA}")
    models = tmp_path_factory.mktemp("third-party")
    unpack = [sys.executable, TEST_DATA / "models" / "unpack.py", models]
    subprocess.run(unpack, check=True, capture_output=True)
    return SimpleNamespace(models=models, root=TEST_DATA)


@pytest.fixture(scope="session")
def colour_model(tmp_path_factory):
    return networks.save(
        networks.colour_classifier(), tmp_path_factory.mktemp("model") / "colour.onnx"
    )


@pytest.fixture(scope="session")
def project(tmp_path_factory, shapes_model, colour_model):
    """Clips, and a script with every kind of state."""
    return projects.write_project(tmp_path_factory.mktemp("project"), [shapes_model, colour_model])


@pytest.fixture(scope="session")
def unbroken(project, tmp_path_factory):
    """The project's results from one process that was left in peace."""
    out = tmp_path_factory.mktemp("unbroken")
    assert jobs.command(*projects.arguments(project, out)).exit_code == 1
    lines = jobs.records(out / "a.mp4.jsonl")
    assert len({item.get("track_id") for line in lines for item in line["objects"]}) > 3
    assert {"colour", "look", "mean", "ground"} <= lines[-2]["objects"][-1]["attributes"].keys()
    return out
