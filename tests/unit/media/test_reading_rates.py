"""The times of streams whose containers have no timestamps."""

from dataclasses import replace
from fractions import Fraction

import pytest

import videoinfer as vi
from tests.support import awkward
from tests.support.awkward import Case, Video
from tests.support.jobs import command, records, summary
from tests.support.reading import numbered, opened, resume_points
from videoinfer.config import RunConfig
from videoinfer.jobs.fingerprint import Fingerprints

H264 = Video("h264", size=(160, 120), frames=11, b_frames=0)
HEVC = replace(H264, container="hevc", codec="libx265")
NO_TIMING = {"x265-params": "log-level=none:pools=none:vui-timing-info=0"}
UNSTATED = {
    "hevc": replace(HEVC, encoder_options=NO_TIMING),
    "mjpeg": replace(H264, container="mjpeg", codec="mjpeg", pix_fmt="yuvj420p"),
}
NOTICE = "it states no frame rate, so its times assume 25 frames/s: give --rate"


def write(folder, *parts):
    return awkward.write(Case("a", "", parts), folder)


def at(rate, frames=11):
    return {number: round(float(number / rate), 4) for number in range(frames)}


@pytest.mark.parametrize("rate", [Fraction(12), Fraction(25, 2), Fraction(30000, 1001)])
@pytest.mark.parametrize(
    "video", [H264, HEVC, replace(H264, container="m4v", codec="mpeg4")], ids=lambda v: v.container
)
def test_a_stated_rate_is_used_whatever_is_given(video, rate, tmp_path):
    path = write(tmp_path, replace(video, rate=rate))
    assert numbered(path)[0] == numbered(path, rate=7)[0] == at(rate)
    with opened(path) as reader:
        list(iter(reader.read, None))
        assert not reader.notices()


def test_a_stated_rate_may_change(tmp_path):
    path = write(tmp_path, *(replace(H264, rate=Fraction(rate), gop=4) for rate in (10, 20)))
    times = at(10) | {11 + number: round(1.05 + number / 20, 4) for number in range(11)}
    for start in resume_points(path):
        assert numbered(path, start=start)[0] == dict(list(times.items())[start.frames :])


@pytest.mark.parametrize("name", UNSTATED)
def test_a_guess_is_told_and_can_be_corrected(name, tmp_path, shapes_model):
    path = write(tmp_path, UNSTATED[name])
    run = "run", path, "--model", shapes_model, "--device", "cpu", "--out", tmp_path / "out"
    outcome = command(*run)
    report = summary(tmp_path / "out")["sources"]["a"]
    assert (outcome.exit_code, report["status"], report["message"]) == (0, "ok", f"a: {NOTICE}")
    assert outcome.stderr.count(NOTICE) == 1
    assert "another model, graph or setting" in command(*run, "--rate", 10).stderr
    assert NOTICE not in command(*run, "--rate", 10, "--overwrite").stderr
    assert [line["time"] for line in records(tmp_path / "out/a.jsonl")] == list(at(10).values())


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("name", UNSTATED)
@pytest.mark.parametrize("rate", [None, 50])
def test_a_paced_file_in_python(name, rate, tmp_path, shapes_model):
    graph = vi.Graph(lambda stream: stream.infer(shapes_model))
    with vi.Pipeline(graph, device="cpu", rate=rate) as pipeline:
        pipeline.add_source(write(tmp_path, UNSTATED[name]), pace="once")
        times = {result.frame: round(result.time, 4) for result in pipeline}
    report = pipeline.summary()["sources"]["a"]
    assert times and times.items() <= at(rate or 25).items()
    assert (report["status"], report["message"]) == ("ok", None if rate else f"a: {NOTICE}")


@pytest.mark.parametrize("rate", [0, -1, float("nan"), float("inf"), "10"])
def test_a_bad_rate_is_refused(rate, shapes_model):
    with pytest.raises(vi.SettingsError, match="rate is from"):
        vi.Pipeline(vi.Graph(lambda stream: stream.infer(shapes_model)), device="cpu", rate=rate)


def test_no_rate_leaves_the_fingerprint_as_it_was():
    assert Fingerprints(RunConfig())._settings == {}
