"""Slow libraries are loaded on first use, and not by an import."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("analytics.tracker", {"numba"}),
        ("analytics.counting", {"numba"}),
        ("overlay", {"cv2", "PIL"}),
        ("overlay.painter", {"numba"}),
        ("jobs.head_start", {"numpy"}),
        ("jobs.run", {"cupy", "numba", "onnx", "torch", "typer"}),
        ("jobs.python_run", {"cupy", "numba", "onnx", "torch", "typer"}),
        ("cli", {"av", "jinja2", "PIL", "pyarrow", "videoinfer.tools.report"}),
    ],
)
def test_an_import_does_not_load(module, unwanted):
    program = f"import sys, videoinfer.{module}; assert not {unwanted} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
