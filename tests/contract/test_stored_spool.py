"""Events that a released version left on disk, which every later version must send."""

import json
import shutil

import pytest

from tests.conftest import ROOT
from tests.support.publishing import attach, counts
from videoinfer.sinks.publishing import Publishers, publisher
from videoinfer.sinks.publishing.transport import Transport


@pytest.fixture
def spool(tmp_path):
    shutil.copytree(ROOT / "tests/stored/spool-1", tmp_path / ".videoinfer/spool")
    [folder] = tmp_path.glob(".videoinfer/spool/*/*")
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the frames that a source's publisher with this login sends, and its errors."""

    class Listing(Transport):
        def run(self):
            while not self._should_stop():
                for message, payload in self._take(1):
                    frames.append(json.loads(payload)["frame"])
                    self._deliver([message])
                self._outbox.linger()

    def sent(login, source):
        frames.clear()
        (publishers := Publishers()).store_events_in(tmp_path)
        [own] = attach(publishers, source, f"mqtt://{login}@127.0.0.1:1/alerts")
        publishers.close(30)
        return frames, counts(own)[2]

    frames = []
    monkeypatch.setattr(publisher, "_transport_class", lambda options: Listing)
    return sent


def test_each_event_finds_its_publisher(spool, run):
    assert run("me:corrected", "door") == ([], 0)
    assert run("me:corrected", "gate") == ([9, 12], 0)
    assert run("me:hunter2", "other") == ([5], 0)
    assert not spool.exists()


def test_damage_costs_only_its_message(spool, run):
    first, second, _ = sorted(spool.glob("0*"))
    first.write_text('{"sour')
    second.write_text("")
    (spool / "owner.json").write_text("")
    assert run("me:hunter2", "gate") == ([5], 1)


def test_a_later_format_is_left(spool, run):
    (spool / "owner.json").write_text('{"format":2}')
    assert run("me:hunter2", "gate") == ([], 0) and len(list(spool.glob("0*"))) == 3
