"""A half-done job with an index, as a released version left it. Every later one must resume it."""

from contextlib import closing

from tests.contract.test_stored_jobs import unpack
from tests.support.jobs import command, summary
from tests.support.stored_entries import assert_each_track_once
from videoinfer.jobs.checkpoint_store import CheckpointStore
from videoinfer.sources.joined_signature import placed_parts


def test_a_stored_job_goes_on_with_its_index(tmp_path):
    """It was stopped in the second of three joined files, with one track ended and one open."""
    unpack("indexed-job-1", tmp_path)
    out, flags = tmp_path / "out", ("--join", "--graph", tmp_path / "graph.lua", "--device", "cpu")
    assert command("run", tmp_path / "gate", "--out", out, *flags).exit_code == 0
    assert summary(out)["sources"]["gate"]["resumed_from"] >= 40
    assert_each_track_once(out, "colour")
    with closing(CheckpointStore(out)) as ledger:
        assert [part.first for part in placed_parts(ledger.entries()["gate"].stamp)] == [0, 3, 6]
