"""Numba's cache, when its files are damaged."""

import importlib
import re
from pathlib import Path

import numba
import pytest

import videoinfer
from videoinfer.util.compiling import entry


@pytest.mark.parametrize("share", [0, 0.5], ids=["empty", "cut"])
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_replaced(suffix, share, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"doubling_{suffix}_{share > 0}.py").write_text("def double(x): return 2 * x")
    double = importlib.import_module(f"doubling_{suffix}_{share > 0}").double

    def is_cached():
        routine = entry(double, (numba.int64,), nogil=False)
        assert routine(21) == 42
        return bool(routine.stats.cache_hits)

    assert [is_cached(), is_cached()] == [False, True]
    [path] = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert [is_cached(), is_cached()] == [False, True]


def test_no_routine_is_cached_another_way():
    sources = Path(videoinfer.__file__).parent.rglob("*.py")
    cached = [path.name for path in sources if re.search(r"jit\(.*cache=True", path.read_text())]
    assert cached == ["compiling.py"]
