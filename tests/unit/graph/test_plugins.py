"""Finding a user's heads and callbacks."""

import pytest

from videoinfer.errors import SettingsError
from videoinfer.graph.plugins import gather_plugins

PLUGIN = """from __future__ import annotations
from dataclasses import dataclass
from os.path import join
from videoinfer.models.custom import Head

@dataclass
class Other:
    count: int

class Reader(Head):
    def decode(self, outputs): ...

def alert(frame): ...
def _helper(): ...
"""


def alert(frame):
    pass


@pytest.fixture
def plugin(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(PLUGIN)
    return path


def test_a_file_gives_its_own_public_functions_and_heads(plugin):
    assert set(gather_plugins([plugin])) == {"Reader", "alert"}


def test_things_go_by_their_names(plugin):
    reader = gather_plugins(str(plugin))["Reader"]
    assert gather_plugins([alert, reader, alert]) == {"alert": alert, "Reader": reader}


def test_a_file_gives_the_same_classes_until_it_changes(plugin):
    first = gather_plugins([plugin, plugin])
    assert gather_plugins([plugin]) == first
    plugin.write_text(PLUGIN.replace("alert", "alarm"))
    assert set(gather_plugins([plugin])) == {"Reader", "alarm"}


def test_two_things_with_one_name(plugin):
    with pytest.raises(SettingsError, match=r"'alert', from .*mine\.py and .*test_plugins\.py"):
        gather_plugins([plugin, alert])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("\nimport not_installed", "2: ModuleNotFoundError"),
        ("import json\n\njson.loads('{')", "3: JSONDecodeError"),
        ("\ndef f(:", "2: SyntaxError"),
        ("raise SystemExit(3)", "1: SystemExit"),
    ],
)
def test_a_failing_import_gives_file_and_line_each_time(plugin, code, message):
    plugin.write_text(code)
    for _ in range(2):
        with pytest.raises(SettingsError, match=rf"mine\.py:{message}"):
            gather_plugins([plugin])


def test_what_is_no_plugin(tmp_path):
    with pytest.raises(SettingsError, match=r"cannot read the plugin .*none\.py"):
        gather_plugins([tmp_path / "none.py"])
    with pytest.raises(SettingsError, match="a plugin is a Python file"):
        gather_plugins([dict])
