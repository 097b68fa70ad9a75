"""`--fps` and `--keyframes` in whole jobs, and one long file on several decoders."""

import av
import pytest

import videoinfer as vi
from tests.conftest import emulate_gpus
from tests.fakes.nvdec import FakeNvdecPool
from tests.support.clips import Clip
from tests.support.jobs import command, records, results, summary, tuned
from tests.support.projects import arguments
from videoinfer.media.decode import video_reader
from videoinfer.runtime import core
from videoinfer.runtime import file_source as file_run
from videoinfer.runtime.pool_sizes import PoolSizes

CLIP = Clip(frames=100)
# At 25 frames a second, with a keyframe every 12.
CHOICES = [
    ({"fps": 2}, [0, 13, 25, 38, 50, 63, 75, 88]),
    ({"fps": 0.3}, [0, 84]),
    ({"fps": 25}, list(range(100))),
    ({"keyframes": True}, list(range(0, 100, 12))),
]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return CLIP.write(tmp_path_factory.mktemp("sampled") / "a.mp4")


@pytest.mark.parametrize(("choice", "frames"), CHOICES)
def test_chosen_frames_keep_their_numbers_and_times(
    each_device, shapes_model, clip, choice, frames
):
    found = list(vi.run(clip, model=shapes_model, **choice, **each_device))
    assert [result.frame for result in found] == frames
    for result in found:
        assert result.time == pytest.approx(result.frame / 25)
        CLIP.check_objects(result.objects, result.frame)


@pytest.mark.parametrize(
    ("choice", "frames"), [({"fps": 10}, [0, 3, 5, 8, 10, 13]), ({"keyframes": True}, [0, 12])]
)
def test_cameras_are_sampled_too(shapes_model, tmp_path, patient, choice, frames):
    with vi.Pipeline(vi.Graph(lambda s: s.infer(shapes_model)), device="cpu", **choice) as pipeline:
        pipeline.add_source(Clip(frames=15).write(tmp_path / "a.mp4"), pace="once")
        assert [result.frame for result in pipeline] == frames
    assert pipeline.summary()["sources"]["a.mp4"]["skipped"] == 15 - len(frames)


def test_a_sampled_job_with_video_and_its_resuming(shapes_model, clip, tmp_path):
    flags = "run", clip, "--out", tmp_path, "--model", shapes_model, "--device", "cpu", "--video"
    assert command(*flags, "--fps", 2).exit_code == 0
    report, lines = summary(tmp_path)["sources"]["a.mp4"], records(tmp_path / "a.mp4.jsonl")
    assert (report["frames"], report["skipped"], report["sequential_reason"]) == (100, 92, None)
    with av.open(tmp_path / "a.mp4.annotated.mp4") as video:
        assert [round(f.time, 2) for f in video.decode()] == [line["time"] for line in lines]
    for other in ["--fps", 3], ["--keyframes"], []:
        assert "another model, graph or setting" in command(*flags, *other).stderr
    assert "Resuming" in command(*flags, "--fps", "2.0").stderr


def test_a_codec_that_must_be_decoded_whole_says_so(shapes_model, tmp_path):
    path = Clip(frames=30, codec="mpeg4").write(tmp_path / "a.mp4")
    flags = "--out", tmp_path / "out", "--model", shapes_model, "--device", "cpu"
    assert "1 decoded whole" in command("run", path, *flags, "--keyframes").stdout
    assert [line["frame"] for line in records(tmp_path / "out/a.mp4.jsonl")] == [0, 12, 24]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fps", 0], "fps is from"),
        (["--fps", "nan"], "fps is from"),
        (["--fps", 1, "--keyframes"], "give one"),
        (["--fps", 1, "--every", 2], "cannot go with fps"),
    ],
)
def test_choices_that_make_no_sense(shapes_model, clip, tmp_path, flags, message):
    outcome = command("run", clip, "--out", tmp_path, "--model", shapes_model, *flags)
    assert outcome.exit_code == 2 and message in outcome.stderr


def test_tracks_may_still_be_asked_about_now_and_then(shapes_model, colour_model, clip):
    graph = vi.Graph(lambda s: s.infer(shapes_model).track().infer(colour_model, every=10))
    with vi.Pipeline(graph, device="cpu", fps=12.5) as pipeline:
        pipeline.add_source(clip)
        assert [result.frame for result in pipeline] == list(range(0, 100, 2))
    # Two tracks, and a new one where the rectangle jumps back.
    assert 20 <= pipeline.summary()["models"]["colour"]["images"] <= 22


def test_a_long_file_on_several_decoders_is_tracked_as_on_one(project, tmp_path, monkeypatch):
    emulate_gpus(monkeypatch)
    path = Clip(frames=300).write(tmp_path / "long.mp4")
    monkeypatch.setattr(core, "choose_decoders", lambda *a, **k: (FakeNvdecPool(), None))
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))

    def run(out):
        flags = arguments(project, out, "cuda")
        outcome = command(flags[0], path, *flags[2:], "--engine", "onnxruntime")
        return summary(out)["sources"]["long.mp4"]["decoders"], outcome.stdout

    assert run(tmp_path / "one")[0] == 1
    for module in video_reader, file_run:
        monkeypatch.setattr(module, "MIN_FRAMES_TO_SHARE", 100)
    decoders, table = run(tmp_path / "several")
    assert decoders > 3 and "1 decoded in parts" in table
    assert results(tmp_path / "several") == results(tmp_path / "one")
