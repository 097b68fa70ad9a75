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


CALLER = """
import sys
from videoinfer.cli import main

sys.argv[1:] = "run", "--help"
try:
    main()
except SystemExit:
    report = open("report.txt", "w")
    report.write("whole")
    sys.exit(5)
"""


def test_a_program_that_calls_the_command_keeps_its_files_and_its_status(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)
    ended = subprocess.run([sys.executable, "caller.py"], cwd=tmp_path, capture_output=True)
    assert (ended.returncode, (tmp_path / "report.txt").read_text()) == (5, "whole")


@pytest.mark.parametrize("program", ["bin/videoinfer", "videoinfer/__main__.py"])
def test_the_command_itself_is_not_taken_apart(tmp_path, program):
    (path := tmp_path / program).parent.mkdir()
    path.write_text("import atexit\natexit.register(print, 'taken apart')\n" + CALLER)
    ended = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert "Usage" in ended.stdout and "taken apart" not in ended.stdout
