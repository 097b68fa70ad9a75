import runpy
import sys

import pytest

import videoinfer


def test_an_import_on_windows_points_to_wsl(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=r"Windows.*WSL"):
        patch.setattr(sys, "platform", "win32")
        runpy.run_path(videoinfer.__file__, run_name="videoinfer.on_windows")
