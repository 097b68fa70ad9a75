"""What keeps the package easy to follow. import-linter holds its layers."""

import ast
from collections import Counter

import pytest

from tests.support.frame_path import PACKAGE, frame_path

CLASSES = [
    (path.relative_to(PACKAGE), node)
    for path in PACKAGE.rglob("*.py")
    for node in ast.parse(path.read_bytes()).body
    if isinstance(node, ast.ClassDef)
]


def test_every_class_says_what_it_is_for():
    def first_line(node):
        return (ast.get_docstring(node) or "").partition("\n")[0]

    assert len(CLASSES) > 100
    assert not [f"{path}: {c.name}" for path, c in CLASSES if first_line(c)[-1:] in ("", ":")]


def test_a_public_class_name_means_one_thing():
    names = Counter(node.name for _, node in CLASSES if not node.name.startswith("_"))
    assert not [name for name, count in names.items() if count > 1]


@pytest.mark.parametrize("flags", [(), ("--pace", "once")], ids=["file", "live"])
def test_a_frame_passes_at_most_30_files(flags, shapes_model, tmp_path, monkeypatch, patient):
    # What is done by the clock is not on a frame's way.
    monkeypatch.setattr("videoinfer.runtime.core._TICK_SECONDS", 600)
    monkeypatch.setattr("videoinfer.sinks.retention._POLL_SECONDS", 600)
    monkeypatch.setattr("videoinfer.sinks.live_jsonl.FLUSH_SECONDS", 600)
    path = frame_path(tmp_path, "--model", shapes_model, "--device", "cpu", *flags)
    assert "graph/executor.py" in path and "sinks/jsonl.py" in path
    assert len(path) <= 30, path
