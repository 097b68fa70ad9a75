"""Choosing a device, with CuPy absent, built for the other vendor, or without its GPU."""

import sys
from types import SimpleNamespace

import pytest

import videoinfer as vi
from videoinfer import devices

from .support.jobs import command


@pytest.fixture
def machine(monkeypatch):
    """Sets which vendor's CuPy is installed, and whose drivers are present."""

    def set_up(build, drivers):
        module = build and SimpleNamespace(PLATFORM=build, CupyGpu=lambda n, _: f"{build}:{n}")
        monkeypatch.setitem(sys.modules, "videoinfer.devices.cupy_gpu", module)
        monkeypatch.delattr(devices, "cupy_gpu", raising=False)
        monkeypatch.setattr(devices, "platforms_present", lambda: drivers)

    return set_up


@pytest.mark.parametrize("verb", ["run", "serve", "verify", "build"])
@pytest.mark.parametrize(
    ("build", "device", "fix"),
    [
        (None, "hip:1", "[amd] extra"),
        (None, "cuda", "[nvidia] extra"),
        ("cuda", "hip", "Uninstall it. Install videoinfer with its [amd] extra"),
        ("hip", "cuda:0", "Uninstall it. Install videoinfer with its [nvidia] extra"),
        (None, "rocm", "not one of auto, cpu, cuda, cuda:N, hip, hip:N"),
    ],
)
def test_an_absent_device_is_one_message(
    machine, videos, shapes_model, tmp_path, verb, build, device, fix
):
    machine(build, [])
    given = {
        "run": [videos.folder, "--model", shapes_model, "--out", tmp_path / "out"],
        "serve": ["--model", shapes_model, "--port", 0],
        "verify": [shapes_model, videos.folder / "a.mp4"],
        "build": [shapes_model],
    }
    outcome = command(verb, *given[verb], "--device", device)
    assert outcome.exit_code == 2 and not (tmp_path / "out").exists()
    assert fix in outcome.stderr and outcome.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("build", "drivers"),
    [
        ("hip", ["hip"]),
        ("hip", ["cuda", "hip"]),
        ("cuda", ["cuda", "hip"]),
        ("hip", []),
        ("cuda", []),
    ],
)
def test_auto_takes_the_gpu_that_cupy_is_built_for(machine, build, drivers):
    machine(build, drivers)
    assert devices.open_device("auto") == f"{build}:0"
    assert devices.open_device(f"{build}:3") == f"{build}:3"


@pytest.mark.parametrize("build", [None, "cuda"])
def test_auto_says_why_it_passes_over_an_amd_gpu(machine, build, caplog):
    machine(build, ["hip"])
    assert vi.Buffer(1).device == "cpu"
    assert "Running on the CPU" in caplog.text and "[amd] extra" in caplog.text
