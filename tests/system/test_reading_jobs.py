"""Further tracks and lost frames, as jobs, workers and paced files report them."""

from dataclasses import replace
from fractions import Fraction

import pytest

import videoinfer as vi
from tests.support.jobs import command, records, results, summary
from tests.unit.media.test_reading_loss import MISSING, PLAIN, STREAMS, without
from tests.unit.media.test_reading_tracks import FRONT, REAR, SMALL, UNREAD, seen, write_tracks


@pytest.mark.parametrize("workers", [(), ("--workers", 1)], ids=["here", "workers"])
def test_a_job_gives_a_further_track_a_source(workers, tmp_path, shapes_model):
    path, out = write_tracks(tmp_path / "a.mp4", SMALL, FRONT, REAR), tmp_path / "out"
    run = "run", path, "--out", out, "--model", shapes_model, "--device", "cpu"
    assert command(*run, *workers).exit_code == 0
    assert seen(out) == {"a.mp4.jsonl": [FRONT] * 10, "a.mp4.track3.jsonl": [REAR] * 10}
    messages = {name: report["message"] for name, report in summary(out)["sources"].items()}
    assert messages == {"a.mp4": f"a.mp4: {UNREAD}", "a.mp4.track3": None}
    assert "2 of 2 files are finished" in command(*run).stderr
    before = results(out)
    assert command(*run, "--overwrite").exit_code == 0
    assert results(out) == before and summary(out)["processed"] == 20


@pytest.mark.parametrize("workers", [None, 1])
def test_python_gives_every_track(workers, tmp_path, shapes_model):
    path = write_tracks(tmp_path / "a.mkv", FRONT, REAR)
    found = vi.run(path, model=shapes_model, device="cpu", workers=workers)
    assert [(result.source, result.objects.labels[0]) for result in found] == [
        *[("a.mkv", "rectangle")] * 10,
        *[("a.mkv.track2", "patch")] * 10,
    ]


@pytest.mark.usefixtures("patient")
def test_a_paced_file_names_the_tracks_that_it_does_not_play(tmp_path, shapes_model):
    with vi.Pipeline(vi.Graph(lambda s: s.infer(shapes_model)), device="cpu") as pipeline:
        pipeline.add_source(write_tracks(tmp_path / "a.mp4", SMALL, FRONT, REAR), pace="once")
        assert {result.width for result in pipeline} == {160}
    [report] = pipeline.summary()["sources"].values()
    assert report["message"] == f"a.mp4: {UNREAD}, video track 3 (h264, 160x160)"


def test_lost_frames_are_failed_in_a_job_and_a_paced_file_is_partial(tmp_path, shapes_model):
    path, _ = without(tmp_path, STREAMS["hevc"], 21)
    flags = "--model", shapes_model, "--device", "cpu", "--every", 10, "--video"
    assert command("run", path, "--out", tmp_path / "out", *flags).exit_code == 1
    report = summary(tmp_path / "out")["sources"]["a"]
    counts = [report[key] for key in ("frames", "processed", "skipped", "dropped", "failed")]
    assert (report["status"], report["finished"], counts) == ("partial", True, [64, 5, 38, 0, 21])
    assert report["message"] == f"a: {MISSING}: 21 frame(s) could not be shown"
    found = [(line["frame"], line["time"]) for line in records(tmp_path / "out/a.jsonl")]
    assert found == [(number, number / 25) for number in (0, 10, 20, 50, 60)]

    path, _ = without(tmp_path, replace(PLAIN, rate=Fraction(200)), 5)
    with vi.Pipeline(vi.Graph(lambda s: s.infer(shapes_model)), device="cpu") as pipeline:
        pipeline.add_source(path, pace="once")
        list(pipeline)
    assert pipeline.summary()["sources"]["a"]["message"] == f"a: {MISSING}"
