"""Choosing a device, with CuPy absent, built for the other vendor, or without its GPU."""

import ctypes
import re
from types import SimpleNamespace

import pytest

import videoinfer as vi
from tests.fakes.emulated_gpu import EmulatedGpu
from tests.support.jobs import command
from videoinfer import devices
from videoinfer.devices import driver, platforms
from videoinfer.tools import doctor

ABSENT = ModuleNotFoundError("No module named 'cupy'")
NO_ROCM = ImportError("libamdhip64.so.7: cannot open shared object file")


@pytest.fixture
def machine(monkeypatch):
    """Sets which vendor's CuPy is installed, and whose drivers are present."""

    def set_up(build, drivers, *, hipcc=True):
        def import_module(name, package=None):
            imported.append(name)
            if isinstance(build, ImportError) and name != "torch":
                raise build
            return SimpleNamespace(PLATFORM=build, CupyGpu=lambda index, _: f"{build}:{index}")

        imported = []
        monkeypatch.setattr(platforms, "import_module", import_module)
        monkeypatch.setattr(platforms, "platforms_present", lambda: drivers)
        monkeypatch.setattr(platforms, "shutil", SimpleNamespace(which=lambda _: hipcc))
        return imported

    return set_up


@pytest.mark.parametrize("verb", ["run", "serve", "verify", "build"])
@pytest.mark.parametrize(
    ("build", "drivers", "device", "fix"),
    [
        (ABSENT, ["hip"], "hip:1", "Install videoinfer with its [amd] extra"),
        (ABSENT, ["cuda"], "cuda", "Install videoinfer with its [nvidia] extra"),
        (NO_ROCM, ["hip"], "hip", "Install ROCm 7.0"),
        (NO_ROCM, ["cuda"], "cuda", "Uninstall it, and install videoinfer with its [nvidia]"),
        ("cuda", ["hip"], "hip", "Uninstall it, and install videoinfer with its [amd]"),
        ("cuda", ["cuda"], "hip", "shows no AMD GPU driver"),
        (ABSENT, [], "hip", 'pip install ".[amd]"'),
        ("hip", ["hip"], "hip", "needs hipcc"),
        (ABSENT, [], "rocm", "not one of auto, cpu, cuda, cuda:N, hip, hip:N"),
    ],
)
def test_an_absent_device_is_one_message(
    machine, videos, shapes_model, tmp_path, verb, build, drivers, device, fix
):
    machine(build, drivers, hipcc=False)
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


@pytest.mark.parametrize("build", [ABSENT, "cuda"])
def test_auto_says_why_it_passes_over_an_amd_gpu(machine, build, caplog):
    machine(build, ["hip"])
    assert vi.Buffer(1).device == "cpu"
    assert "Running on the CPU" in caplog.text and "[amd] extra" in caplog.text


def test_torchs_rocm_build_is_loaded_before_cupy(machine, tmp_path, monkeypatch):
    spec = SimpleNamespace(origin=tmp_path / "__init__.py")
    monkeypatch.setattr(platforms, "find_spec", lambda _: spec)
    for version, first in ("None", []), ("'7.0'", ["torch"]):
        (tmp_path / "version.py").write_text(f"hip = {version}")
        imported = machine("hip", ["hip"])
        devices.open_device("auto")
        assert imported == [*first, ".cupy_gpu"]


def test_a_real_gpu_has_a_pci_address(cuda):
    address = devices.open_device(cuda["device"]).pci_address
    assert re.fullmatch(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d", address)


class Driver:
    """NVIDIA's driver, for GPUs of these compute capabilities."""

    def __init__(self, monkeypatch, *capabilities):
        self._capabilities, self.contexts = capabilities, []
        library = SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _: self})
        monkeypatch.setattr(driver, "ctypes", library)

    def cuInit(self, flags):
        return 0

    def cuDeviceGet(self, gpu, index):
        gpu._obj.value = index
        return 0 if index < len(self._capabilities) else 101

    def cuDeviceGetAttribute(self, value, attribute, gpu):
        value._obj.value = self._capabilities[gpu.value][attribute - 75]
        return 0

    def cuDevicePrimaryCtxRetain(self, context, gpu):
        self.contexts.append(gpu.value)


@pytest.mark.parametrize("build", [ABSENT, "cuda"])
def test_a_gpu_that_cuda_has_dropped_is_passed_over(machine, monkeypatch, caplog, build):
    machine(build, ["cuda"])
    Driver(monkeypatch, (7, 0))
    message = "cuda:0 is too old: it has compute capability 7.0, and CUDA 13 needs 7.5"
    with pytest.raises(vi.DeviceError, match=message):
        devices.open_device("cuda")
    assert devices.open_device("auto").name == "cpu"
    assert f"Running on the CPU, since {message}" in caplog.text


def test_the_head_start_the_workers_and_doctor_leave_out_the_same_gpus(machine, monkeypatch):
    machine("cuda", ["cuda"])
    nvidia, names = Driver(monkeypatch, (6, 1), (7, 5), (5, 2), (12, 0)), ["cuda:1", "cuda:3"]
    for name in ("auto", "cuda:1", "cuda:2", "cuda:3", "cuda:4"):
        driver.start_cuda(name, with_context=True)
    assert nvidia.contexts == [1, 3]
    gpu = EmulatedGpu()
    gpu.gpu_count = 4
    assert gpu.usable_gpus() == names

    def run(check, name):
        if name == "cuda:4":
            return False, "cuda:4 does not exist"
        return doctor.outcome_of(devices.open_device, name)

    checks = list(doctor.Diagnostics(run)._device_checks("cuda"))
    assert [check.name for check in checks if check.works] == names
    assert ["compute capability" in check.detail for check in checks] == [True, False] * 2


def test_the_driver_gives_a_real_gpus_compute_capability(cuda):
    gpu = devices.open_device(cuda["device"])
    assert "{}.{}".format(*driver.compute_capability(gpu.index)) == gpu.architecture
    assert gpu.name in gpu.usable_gpus() and driver.compute_capability(gpu.gpu_count) is None
