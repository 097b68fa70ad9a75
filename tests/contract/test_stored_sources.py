"""Servers' source lists as released versions left them, which every later version must open."""

import shutil
from contextlib import closing

import pytest

from tests.conftest import ROOT
from videoinfer.server.stored_sources import NewSource, StateDir
from videoinfer.sources.spec import SourceSpec
from videoinfer.stats import Drawing

ZONES = (Drawing(kind="zone", name="yard", points=((0, 0), (1, 0), (1, 1)), linger_seconds=5),)
GIVEN = SourceSpec("cam-a", "rtsp://cam/a", {"every": "1", "old": "x"})


@pytest.mark.parametrize(
    ("version", "given", "drawings"),
    [
        (1, NewSource(GIVEN.location, "cam-a", GIVEN.params, ()), ()),
        (2, NewSource("rtsp://cam/b", "cam-a~2", {"every": 2}, ZONES), ZONES),
    ],
)
def test_a_stored_list_opens(version, given, drawings, tmp_path):
    (tmp_path / ".videoinfer").mkdir()
    sample = ROOT / "tests" / "stored" / f"sources-{version}.json"
    shutil.copy(sample, tmp_path / ".videoinfer" / "sources.json")
    with closing(StateDir(tmp_path)) as state_dir:
        stored = state_dir.found
    [source] = stored.named([GIVEN], ())
    wanted = stored.following([source]).wanted({source.name: source})
    assert list(wanted.values()) == [given, NewSource("clip.mp4", "added", {"on": True}, drawings)]
