"""The torch engine under `torch.compile`."""

import pytest

from tests.unit.engines.test_torch_operators import check


@pytest.mark.parametrize("backend", ["cpu-torch", "gpu-torch"], indirect=True)
def test_compiled(backend, monkeypatch, caplog):
    # Finding out which vector instructions the C++ compiler has would double the time.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")
    caplog.set_level("INFO", "videoinfer")
    names = ["Conv", "Gemm", "SiLU", "Shape, Range", "Split", "Resize nearest"]
    check(names, backend["device"], 1e-2, compile=True)
    assert "Compiling for batches" in caplog.text
