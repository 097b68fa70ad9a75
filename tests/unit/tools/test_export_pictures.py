"""`videoinfer export --images` of real jobs: each picture is the frame that its boxes are of."""

import json
import shutil
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from tests.support import awkward, recordings
from tests.support.awkward import Case, Video
from tests.support.clips import COLOURS, Clip
from tests.support.folders import write_lines
from tests.support.jobs import command, records, summary
from videoinfer.jobs.checkpoint_store import CheckpointStore

STORED = Path(__file__).parents[2] / "stored"


@pytest.fixture
def run(tmp_path, shapes_model):
    def run(source, *flags, status=0):
        model = () if "--graph" in flags else ("--model", shapes_model)
        out = "--out", tmp_path / "out", "--device", "cpu"
        outcome = command("run", source, *model, *out, *flags)
        assert outcome.exit_code == status, outcome.output

    return run


@pytest.fixture
def export(tmp_path):
    """Gives each picture's record in COCO with its pixels and boxes, or else the error."""

    def export(*flags, status=0):
        shutil.rmtree(out := tmp_path / "set", ignore_errors=True)
        outcome = command("export", tmp_path / "out", "--format", "coco", "--out", out, *flags)
        assert outcome.exit_code == status, outcome.output
        if status:
            assert not out.exists()
            return outcome.output
        coco = json.loads((out / "annotations/instances_default.json").read_bytes())
        for image in coco["images"] if "--images" in flags else ():
            image["rgb"] = np.asarray(Image.open(out / "images" / image["file_name"]), int)
            image["boxes"] = [
                a["bbox"] for a in coco["annotations"] if a["image_id"] == image["id"]
            ]
        return coco["images"]

    return export


def assert_under_their_boxes(images):
    """The red rectangle moves by at least two pixels a frame."""
    assert images
    for image in images:
        assert image["rgb"].shape[:2] == (image["height"], image["width"])
        rows, columns = np.nonzero(np.abs(image["rgb"] - COLOURS["rectangle"]).max(axis=2) < 40)
        centres = np.array([(x + w / 2, y + h / 2) for x, y, w, h in image["boxes"]]) - 0.5
        assert np.abs(centres - (columns.mean(), rows.mean())).max(axis=1).min() < 1.2, image[
            "frame"
        ]


@pytest.mark.parametrize("flags", [("--every", 23), ("--fps", 1)])
def test_frames_of_awkward_videos(flags, run, export, tmp_path):
    turned = Video(size=(240, 320), rotation=90, gaps_ms=(20, 70, 33), frames=55)
    wide = Video("mpegts", sar=Fraction(2), frames=26, start=Fraction(100))
    (folder := tmp_path / "in").mkdir()
    awkward.write(Case("turned.mp4", "", [turned]), folder)
    awkward.write(Case("reset.ts", "", [wide, wide]), folder)
    Image.fromarray(Clip().shown(3)).save(folder / "still.png")
    run(folder, *flags)
    images = export("--images")
    assert len(images) == 7 and images[3]["file_name"] == "still.jpg"
    assert_under_their_boxes(images)


def test_joined_videos_with_an_overlap_and_a_gap(run, export, tmp_path):
    files = recordings.write_pieces(tmp_path / "gate", [(0, 40), (20, 70), (120, 150)])
    run(tmp_path / "gate", "--join", "--clock", recordings.PATTERN, "--every", 13)
    images = export("--images")
    assert [image["frame"] for image in images] == list(range(0, 100, 13))
    for image in images:
        shown = recordings.picture(round(image["time"] * recordings.RATE))
        assert np.abs(image["rgb"] - shown).mean() < 2
    assert_under_their_boxes(images)
    shutil.copyfile(files[0], files[2])
    assert f"{files[2]} has changed" in export("--images", status=2)


def test_joined_videos_whose_places_an_earlier_release_did_not_store(
    run, export, tmp_path, monkeypatch
):
    monkeypatch.setattr("videoinfer.tools.export.pictures.placed_parts", lambda stamp: [])
    recordings.write_pieces(tmp_path / "gate", [(0, 3), (10, 14)])
    run(tmp_path / "gate", "--join")
    assert_under_their_boxes(export("--images"))
    run(tmp_path / "gate", "--join", "--every", 2, "--overwrite")
    assert "an earlier release" in export("--images", status=2)


def test_a_half_done_job_gives_the_pictures_that_it_can_vouch_for(export, tmp_path):
    shutil.unpack_archive(STORED / "indexed-job-1.tar.xz", tmp_path)
    with closing(CheckpointStore(tmp_path / "out")) as ledger:
        ledger.store([replace(ledger.entries()["gate"], path=bytes(tmp_path / "gate"))])
    lines = records(path := tmp_path / "out/gate.jsonl.part")
    write_lines(path, [*lines, lines[-1] | {"frame": 999, "file": "later.mp4"}])
    images = export("--images")
    assert len(images) == len(lines) == len(export()) - 1
    assert_under_their_boxes(images)


def test_a_video_that_lacks_frames(run, export, tmp_path):
    def lose(packets):
        del packets[15:17]

    run(
        awkward.write(Case("a.ts", "", [Video("mpegts", frames=50, rewrite=lose)]), tmp_path),
        "--every",
        44,
        status=1,
    )
    images = export("--images")
    assert [image["frame"] for image in images] == [0, 44]
    assert_under_their_boxes(images)


def test_joined_stills(run, export, tmp_path):
    (folder := tmp_path / "lapse").mkdir()
    for number in (1, 2, 5, 6, 7):
        Image.fromarray(Clip().shown(number)).save(folder / f"{number}.png")
    run(folder, "--join", "--every", 2)
    images = export("--images")
    assert [image["file"] for image in images] == ["1.png", "5.png", "7.png"]
    assert_under_their_boxes(images)
    (folder / "6.png").replace(folder / "5.png")
    assert "5.png has changed" in export("--images", status=2)


def test_moved_changed_and_pixelated_sources(run, export, tmp_path):
    video, moved = Clip(frames=3).write(tmp_path / "a/a.mp4"), tmp_path / "b/a.mp4"
    run(video, "--pixelate", "patch")
    assert "--unpixelated" in export("--images", status=2) and len(export()) == 3
    # Release 0.1.0 did not say which videos it had pixelated.
    older = summary(tmp_path / "out")
    assert older["sources"]["a.mp4"]["videos"][0].pop("pixelated")
    (tmp_path / "out/summary.json").write_text(json.dumps(older))
    assert "--unpixelated" in export("--images", status=2)
    video.parent.rename(moved.parent)
    assert f"{video} is gone" in export("--images", "--unpixelated", status=2)
    run(moved, "--pixelate", "patch")
    assert "--unpixelated" in export("--images", status=2)
    assert_under_their_boxes(export("--images", "--unpixelated"))
    Clip(frames=3, mirrored=True).write(moved)
    assert f"{moved} has changed" in export("--images", "--unpixelated", status=2)


def test_a_frame_that_one_detector_skipped_is_left_out(run, export, tmp_path, shapes_model):
    (script := tmp_path / "graph.lua").write_text(f"""
        local function model(name) return vi.model {{ file = "{shapes_model}", name = name }} end
        function graph(stream)
          stream:infer(model("often"))
          stream:infer(model("seldom"), {{ every = 3 }})
          stream:infer(model("unwritten"), {{ every = 2, write = false }})
          stream:motion():infer(model("gated"))
        end""")
    run(Clip(frames=5).write(tmp_path / "a.mp4"), "--graph", script)
    intervals = summary(tmp_path / "out")["sources"]["a.mp4"]["detector_intervals"]
    assert intervals == {"seldom": 3, "gated": 0}
    assert [image["frame"] for image in export()] == [0, 3]
    assert summary(tmp_path / "out")["models"]["often"]["labels"] == list(COLOURS)


@pytest.mark.parametrize("name", ["job-1", "joined-1", "counting-1", "camera-1"])
def test_results_of_earlier_releases(name, export, tmp_path):
    shutil.unpack_archive(STORED / f"{name}.tar.xz", tmp_path)
    lines = [line for path in tmp_path.glob("out/*.jsonl*") for line in records(path)]
    kept = [
        (line["source"], line["frame"])
        for line in lines
        if "error" not in line and not any("predicted" in own for own in line["objects"])
    ]
    assert sorted((image["source"], image["frame"]) for image in export()) == sorted(kept)
