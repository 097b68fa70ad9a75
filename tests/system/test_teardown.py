"""Ending a process without taking its libraries apart."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, sys
from videoinfer.util.teardown import leave_to_exit, skip_teardown
from videoinfer.graph.plugins import gather_plugins

class Library:
    def __del__(self):
        print("taken apart")

library = Library()
atexit.register(print, "handler")
gather_plugins(sys.argv[1:])
print("output")
skip_teardown(3)
leave_to_exit([Library()])
sys.exit(3)
"""


@pytest.mark.parametrize("has_plugin", [False, True])
def test_only_a_process_with_plugins_is_taken_apart(tmp_path, has_plugin):
    (plugin := tmp_path / "plugin.py").touch()
    command = [sys.executable, "-c", PROGRAM, *[plugin] * has_plugin]
    ended = subprocess.run(command, capture_output=True, text=True)
    apart = ["taken apart"] * has_plugin
    expected = ["output", *apart, "handler", *apart]
    assert ended.stdout.splitlines() == expected
    assert ended.returncode == 3
