"""Every kernel compiles for real GPUs, which needs none to be present."""

import re
from importlib.util import find_spec

import pytest

from videoinfer.devices.gpu import kernel_folder, kernel_source

from .conftest import need
from .stand_ins.emulated_gpu import kernel_names

FILES = sorted(path.stem for path in kernel_folder().glob("*.cu"))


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


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("file", FILES)
def test_compiles_without_warnings_or_double_precision(file, half, architecture):
    source = kernel_source(file, half=half)
    ptx = compile_with_nvrtc(source, architecture)
    assert re.findall(r"\.entry (\w+)", ptx) == kernel_names(source) != []
    assert ".f64" not in ptx
