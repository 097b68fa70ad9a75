"""Decoders that are opened while a job's models load."""

import shutil

import pytest

from tests.fakes.nvdec import FakeNvdecPool
from tests.support.clips import Clip
from tests.support.jobs import command, results, summary, tuned
from tests.support.waiting import wait_for
from videoinfer.jobs import early_decoders
from videoinfer.media.decode.hardware.memory import MemoryBudget
from videoinfer.runtime import core
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.runtime.store import ModelStore


class CountingPool(FakeNvdecPool):
    def __init__(self):
        super().__init__()
        self.memory, self.opened = MemoryBudget(lambda: 2**33, 3, lambda frame_bytes: 8), []

    def _open(self, wanted):
        self.opened.append(wanted)
        return super()._open(wanted)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "videos").mkdir()
    Clip(frames=10).write(folder / "0.mp4")
    for number in range(1, 5):
        shutil.copy(folder / "0.mp4", folder / f"{number}.mp4")
    return folder


@pytest.fixture
def run(folder, shapes_model, tmp_path, monkeypatch):
    """The model loads only when so many decoders are open. Gives how many were by then, and all."""
    monkeypatch.setattr(PoolSizes, "for_device", tuned(open_sources=3, decode_threads=3))
    load = ModelStore._load

    def run(name, awaited):
        pool, early = CountingPool(), []

        def slowly(*arguments):
            wait_for(lambda: len(pool.opened) >= awaited)
            models = load(*arguments)
            early.append(len(pool.opened))
            return models

        monkeypatch.setattr(core, "choose_decoders", lambda *given, **named: (pool, None))
        monkeypatch.setattr(ModelStore, "_load", slowly)
        command("run", folder, "--model", shapes_model, "--device", "cpu", "--out", tmp_path / name)
        assert pool.lent == 0
        return *early, len(pool.opened)

    return run


def test_the_first_files_find_their_decoders_open_and_give_the_same(run, tmp_path, monkeypatch):
    assert run("early", 3) == (3, 3)
    monkeypatch.setattr(early_decoders, "_MAX_SHARE", 0.001)
    assert run("no room", 0)[0] == 0
    assert len(results(tmp_path / "early")) == 5
    assert results(tmp_path / "early") == results(tmp_path / "no room")


def test_a_file_that_cannot_be_read_fails_only_itself(run, folder, tmp_path):
    (folder / "0.mp4").write_text("not a video")
    assert run("out", 2)[0] == 2
    statuses = [source["status"] for source in summary(tmp_path / "out")["sources"].values()]
    assert sorted(statuses) == ["failed", *["ok"] * 4]
