"""Every kernel compiles for real GPUs, which needs none to be present."""

import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from itertools import product

import pytest

from tests.conftest import need
from tests.fakes.emulated_gpu import kernel_names
from videoinfer.devices.gpu import kernel_folder, kernel_source

FILES = sorted(path.stem for path in kernel_folder().glob("*.cu"))
# They are for the tensor cores of NVIDIA's newer GPUs. Others leave those layers to PyTorch.
FILES.remove("convolution")
FILES.remove("hopper")


def compile_with_nvrtc(source, architecture):
    need(find_spec("cupy"), "CuPy is not installed")
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture={architecture}", "--std=c++17"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    assert not nvrtc.getProgramLog(program).strip("\0 \n")
    return nvrtc.getPTX(program).decode()


@pytest.mark.parametrize(
    ("file", "half", "architecture"),
    [*product(FILES, [False, True], ["sm_75", "sm_90"]), ("convolution", True, "sm_80")],
)
def test_compiles_without_warnings_or_double_precision(file, half, architecture):
    source = kernel_source(file, half=half)
    ptx = compile_with_nvrtc(source, architecture)
    assert re.findall(r"\.entry (\w+)", ptx) == kernel_names(source) != []
    assert ".f64" not in ptx


@pytest.mark.parametrize(("half", "target", "wave"), [(False, "gfx90a", 64), (True, "gfx1030", 32)])
@pytest.mark.parametrize("file", FILES)
def test_compiles_for_amd_at_both_wave_sizes(file, half, target, wave, tmp_path):
    need(shutil.which("hipcc"), "hipcc is not installed")
    source, path = kernel_source(file, half=half), tmp_path / "kernel.hip"
    # HIP's run-time compiler, which CuPy uses, includes this by itself.
    path.write_text(f"#include <hip/hip_runtime.h>\n{source}")
    flags = ["-std=c++17", "-Werror", "-Wno-unused-command-line-argument", "--cuda-device-only"]
    compiled = subprocess.run(
        ["hipcc", f"--offload-arch={target}", *flags, "-S", path, "-o", "-"],
        env=os.environ | {"HIP_PLATFORM": "amd"},
        capture_output=True,
        text=True,
    )
    assert compiled.returncode == 0, compiled.stderr
    assert re.findall(r"\.amdhsa_kernel (\w+)", compiled.stdout) == kernel_names(source) != []
    assert set(re.findall(r"\.wavefront_size: (\d+)", compiled.stdout)) == {str(wave)}
    assert "_f64" not in compiled.stdout


@pytest.mark.parametrize("file", FILES)
def test_relies_on_no_warp(file):
    assert not re.search(
        r"warpSize|__shfl|__ballot|__syncwarp|volatile", kernel_source(file, half=True)
    )
