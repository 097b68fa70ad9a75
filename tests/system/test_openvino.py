"""Every OpenVINO test, in a process that has the build of ONNX Runtime with that provider."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT, need


def test_the_build_with_a_second_provider_passes_its_tests():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("OpenVINO's wheels are for x86")
    folder = Path(sys.prefix, "openvino")
    need(folder.is_dir(), f"run: pip install --no-deps --target {folder} onnxruntime-openvino")
    # Found by their fixture, so that moving a test does not leave it out.
    paths = [path for path in ROOT.glob("tests/**/test_*.py") if "backend" in path.read_text()]
    wanted = "cpu-openvino and not yolov5 and not yolox"
    outcome = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", wanted, *paths],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    assert "not usable" not in outcome.stdout and re.search(r"\b\d\d passed", outcome.stdout)
