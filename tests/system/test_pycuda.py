"""PyCUDA applications, each in a process of its own since they set up the GPU on import."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.conftest import ROOT

APPLICATION = """
import runpy, sys
import numpy as np
from pycuda import driver, gpuarray
import pycuda.{start}
import videoinfer as vi
from tests.support.clips import COLOURS, Clip, to_yuv

own, held = driver.Context.get_current(), gpuarray.to_gpu(np.arange(5, dtype="f4"))
measure, frames = runpy.run_path("examples/with_pycuda.py")["measure"], []
for result, brightness, colours in measure(*sys.argv[1:]):
    assert driver.Context.get_current() == own
    assert (held * 2).get().tolist() == [0, 2, 4, 6, 8]
    luma = to_yuv(Clip().shown(result.frame), "bt709", False, 8)[0]
    assert abs(brightness - luma.mean()) < 1, (brightness, luma.mean())
    assert sorted(result.objects.labels) == sorted(COLOURS)
    np.testing.assert_allclose(colours, [COLOURS[x] for x in result.objects.labels], atol=8)
    frames.append(result.frame)
assert frames == list(range(0, 40, 6))

slow_fill = pycuda.compiler.SourceModule('''__global__ void fill(float* values) {{
  for (long long start = clock64(); clock64() - start < 100000000;);
  values[threadIdx.x] += threadIdx.x;
}}''').get_function("fill")
for kind in "pageable pinned mapped device unified".split():
    buffer = vi.Buffer(4, kind=kind, device="cuda")
    buffer.on_host(write=True)[:] = 10
    slow_fill(buffer.on_device(write=True), block=(4, 1, 1))
    assert buffer.on_host().tolist() == [10, 11, 12, 13], kind
with vi.Model(sys.argv[2], device="cuda") as model:
    assert len(model.commit(Clip().shown(0)).result().objects) == 2
    assert held.get().sum() == (held + 0).get().sum() == 10
"""


@pytest.fixture
def python(cuda, videos, shapes_model):
    if not find_spec("pycuda"):
        pytest.skip("PyCUDA is not installed")

    def run(*words):
        command = [sys.executable, *words, videos.folder / "a.mp4", shapes_model]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_example(python):
    lines = python("examples/with_pycuda.py").splitlines()
    assert len(lines) == 7 * 3 and lines[-3].startswith("a.mp4 36: luma 12")


@pytest.mark.parametrize("start", ["autoprimaryctx", "autoinit"])
def test_an_application_keeps_its_context_and_reads_our_memory(python, start):
    python("-c", APPLICATION.format(start=start))
