"""What importing the package does."""

import os
import runpy
import sys

import pytest

import videoinfer


def test_an_import_on_windows_points_to_wsl(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=r"Windows.*WSL"):
        patch.setattr(sys, "platform", "win32")
        runpy.run_path(videoinfer.__file__, run_name="videoinfer.on_windows")


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_an_import_turns_telemetry_off_unless_told_otherwise(monkeypatch, given, expected):
    monkeypatch.setattr(os, "environ", {"ORT_DISABLE_TELEMETRY": given} if given else {})
    runpy.run_path(videoinfer.__file__, run_name="videoinfer.again")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == expected
