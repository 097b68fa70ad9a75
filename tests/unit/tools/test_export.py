"""`videoinfer export` of folders written by hand, as other libraries load it."""

import json

import motmetrics
import numpy as np
import pycocotools.mask
import pytest
import supervision as sv
import yaml
from PIL import Image
from pycocotools.coco import COCO

from tests.support.folders import NOON, record, thing, write_lines, write_source, write_summary
from tests.support.jobs import command
from videoinfer.tools.export.formats import YoloWriter

COCO_FILE = "annotations/instances_default.json"


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results"


@pytest.fixture
def export(tmp_path, results):
    """Gives a new folder, and what was said."""

    def run(format, *flags, status=0, out=None):
        out = out or tmp_path / f"set{len(list(tmp_path.iterdir()))}"
        outcome = command("export", results, "--format", format, "--out", out, *flags)
        assert outcome.exit_code == status, outcome.output
        return out, outcome.output

    return run


def frames_in(out):
    return [image["frame"] for image in json.loads((out / COCO_FILE).read_bytes())["images"]]


def yolo_labels(out):
    return {path.stem: path.read_text() for path in sorted(out.glob("labels/train/*"))}


def load_yolo(out, size=(640, 360), **options):
    (out / "images/train").mkdir(parents=True)
    for stem in yolo_labels(out):
        Image.new("1", size).save(out / f"images/train/{stem}.png")
    paths = (str(out / name) for name in ("images/train", "labels/train", "data.yaml"))
    return sv.DetectionDataset.from_yolo(*paths, **options)


def test_other_libraries_load_the_same_boxes(results, export):
    boxes = [[0.0, 0.1, 7679.9, 4320.0], [7001.3, 4100.7, 7003.4, 4101.8], [10.2, 20, 110.7, 220.5]]
    labels = ["no", "1.10", "größe: #1"]
    objects = [
        thing(label, box=box, class_id=3 * at, track_id=at)
        for at, (label, box) in enumerate(zip(labels, boxes, strict=True))
    ]
    size = {"width": 7680, "height": 4320}
    write_source(results, "a.mp4", {"objects": objects, **size}, size)
    coco = export("coco")[0]
    from_coco = sv.DetectionDataset.from_coco(str(coco / "images"), str(coco / COCO_FILE))
    for dataset in (from_coco, load_yolo(export("yolo")[0], (7680, 4320))):
        full, empty = (dataset.annotations[path] for path in dataset.image_paths)
        np.testing.assert_allclose(full.xyxy, boxes, atol=0.002)
        assert [dataset.classes[at] for at in full.class_id] == labels and not len(empty)
    first = COCO(coco / COCO_FILE).anns[1]
    assert (first["score"], first["track_id"], first["category_id"]) == (0.9137, 0, 1)

    mot = export("mot")[0]
    table = motmetrics.io.loadtxt(mot / "a.txt")
    assert list(table.index) == [(1, 1), (1, 2), (1, 3)]
    near, sides = table[["X", "Y"]].to_numpy(), table[["Width", "Height"]].to_numpy()
    np.testing.assert_allclose(np.hstack([near, near + sides]), boxes, atol=1e-9)
    names = json.loads((mot / "classes.json").read_bytes())
    assert [names[str(number)] for number in table["ClassId"]] == labels


def test_class_ids_are_the_models_whatever_is_chosen(results, export):
    plate, face = thing("plate", class_id=0, model="z"), thing("face", class_id=2, model="y2")
    write_source(results, "a.mp4", [thing("person", class_id=0, model="m"), thing(model="m")])
    write_source(results, "b.mp4", [plate, face, thing(class_id=7, model="z")])
    out, _ = export("yolo", "--source", "b.mp4")
    names = yaml.safe_load((out / "data.yaml").read_text())["names"]
    assert names == {0: "person", 1: "unused_1", 2: "car", 3: "face", 4: "plate"}
    [text] = yolo_labels(out).values()
    assert [line[0] for line in text.splitlines()] == ["4", "3", "2"]


def test_every_format_has_all_of_the_models_classes(results, export):
    labels = ["person", "bicycle", "car", "bus"]
    write_source(results, "a.mp4", [thing(), thing("plate", class_id=0, model="alpr")])
    models = {"yolo": labels, "alpr": ["plate", "sign"], "unwritten": list("abcde")}
    models = {name: {"name": name, "labels": own} for name, own in models.items()}
    write_summary(results, {}, models=models)
    coco = export("coco")[0]
    from_coco = sv.DetectionDataset.from_coco(str(coco / "images"), str(coco / COCO_FILE))
    for dataset in (from_coco, load_yolo(export("yolo")[0])):
        [found] = dataset.annotations.values()
        assert dataset.classes == [*labels, "plate", "sign"] and list(found.class_id) == [2, 4]
    write_summary(
        results, {}, models={"yolo": {"name": "yolo", "labels": ["of", "another", "run"]}}
    )
    names = json.loads((export("mot")[0] / "classes.json").read_bytes())
    assert names == {"1": "plate", "2": "unused_1", "3": "car"}


def test_masks_keep_their_parts_and_holes(results, export):
    mask = np.zeros((360, 640), np.uint8, order="F")
    mask[20:120, 10:110] = mask[20:60, 130:170] = 1
    mask[50:80, 40:70] = 0
    rles = [pycocotools.mask.encode(own) for own in (mask, mask * 0)]
    objects = [thing(mask=rle | {"counts": rle["counts"].decode()}) for rle in rles]
    # One that its mask falls short of, or passes by a fraction, and one that it lies far outside.
    boxes = [[3.5, 20.3, 169.6, 131.0], thing()["box"], [10, 20, 110, 120]]
    objects = [own | {"box": box} for own, box in zip([*objects, objects[0]], boxes, strict=True)]
    write_source(results, "a.mp4", objects)
    coco = COCO(export("coco")[0] / COCO_FILE)
    assert (coco.annToMask(coco.anns[1]) == mask).all() and coco.anns[1]["area"] == mask.sum()
    [found] = load_yolo(out := export("yolo")[0]).annotations.values()
    np.testing.assert_allclose(found.xyxy, [*boxes[:2], [10, 20, 170, 120]], atol=0.01)
    points = np.array(yolo_labels(out)["a_000000"].splitlines()[0].split()[1:], float)
    polygon = (points.reshape(-1, 2) * (640, 360)).ravel().tolist()
    [filled] = pycocotools.mask.frPyObjects([polygon], 360, 640)
    # The hole's corners are cut.
    assert (pycocotools.mask.decode(filled) != mask).sum() <= 4

    write_source(results, "b.mp4", [thing()])
    out, said = export("yolo")
    assert "one kind of shape" in said and len(yolo_labels(out)["a_000000"].split()) == 15


def test_keypoints_and_oriented_boxes(results, export):
    points = [[64, 36, 0.9], [70, 40, 0.1], [-5, 40, 0.9]]
    write_source(results, "pose.mp4", [thing(keypoints=points), thing("bus", class_id=5)])
    write_source(results, "obb.mp4", [thing(obb=[100, 100, 40, 20, 1.5708])])
    coco = COCO(export("coco")[0] / COCO_FILE)
    assert coco.anns[1]["obb"] == [100, 100, 40, 20, 1.5708] and len(coco.cats[3]["keypoints"]) == 3
    assert (coco.anns[2]["keypoints"], coco.anns[2]["num_keypoints"]) == ([64, 36, 2] + [0] * 6, 1)
    out, _ = export("yolo", "--source", "pose.mp4")
    car, bus = (line.split()[5:] for line in yolo_labels(out)["pose_000000"].splitlines())
    assert (car, bus) == (["0.1", "0.1", "2"] + ["0"] * 6, ["0"] * 9)
    assert yaml.safe_load((out / "data.yaml").read_text())["kpt_shape"] == [3, 3]
    [found] = load_yolo(export("yolo", "--source", "obb.mp4")[0], is_obb=True).annotations.values()
    corners = [[110, 80], [110, 120], [90, 120], [90, 80]]
    np.testing.assert_allclose(found.data["xyxyxyxy"][0], corners, atol=0.01)


def test_frames_are_sampled_by_time_and_by_score(results, export):
    scores = {3: 0.4, 9: 0.3, 24: 0.45, 30: 0.5, 60: 0.2}
    write_source(results, "a.mp4", *([thing(), thing(score=scores.get(n, 0.9))] for n in range(70)))
    assert frames_in(export("coco", "--interval", "1s")[0]) == [0, 25, 50]
    assert frames_in(export("coco", "--below", 0.5)[0]) == [3, 9, 24, 60]
    out, said = export("coco", "--below", 0.5, "--interval", "1s")
    assert frames_in(out) == [9, 60] and "2 frame(s) with 4 object(s)" in said
    out, said = export("coco", "--below", 0.1, status=2)
    assert "no frame with a score below 0.1" in said and not out.exists()


def test_frames_that_were_not_searched_are_no_negatives(results, export):
    found, predicted = [thing(track_id=0), thing()], [thing(track_id=0, predicted=True)]
    write_source(results, "a.mp4", found, predicted, [], [], {"error": "a rule failed"}, [])
    # Without its intervals, any empty frame may be one that was skipped.
    assert frames_in(export("coco")[0]) == [0]
    write_summary(results, {"a.mp4": {"detector_intervals": {"yolo": 2}}})
    out, said = export("coco")
    assert frames_in(out) == [0, 2] and "skipped, which are left out: 3" in said
    out, said = export("mot")
    assert list(motmetrics.io.loadtxt(out / "a.txt").index) == [(1, 1), (2, 1)]
    assert "without a track, which are left out: 1" in said
    write_summary(results, {}, models={"m": {"task": "classify"}})
    assert "none of its models finds objects" in export("coco", status=2)[1]


def test_names_stay_distinct(results, export):
    videos = "gate/a.mp4", "gate_a.mp4", "Gate_A.mkv", "b.mp4"
    for name in (*videos, "b_000000.jpg", "my photo.v2.png"):
        write_source(results, name, [thing()])
    out, _ = export("yolo")
    assert len(yolo_labels(out)) == 6 and {"b_000000", "my photo.v2"} < yolo_labels(out).keys()
    images = COCO(export("coco")[0] / COCO_FILE).imgs.values()
    assert {"b_000000~_000000.jpg", "my photo.v2.png"} < {image["file_name"] for image in images}
    assert len({image["file_name"] for image in images}) == 6


def test_each_run_of_a_camera_is_a_sequence(results, export):
    for stamp, start, frames in (("120000", 0, [0, 1]), ("120001", 0, [25]), ("120100", 60, [0])):
        lines = [record("cam", n, thing(), wall_time=NOON + start + n / 25) for n in frames]
        write_lines(results / f"cam.20261225T{stamp}Z.jsonl", lines, tail='{"sou')
    out, said = export("mot")
    tables = {path.stem: list(motmetrics.io.loadtxt(path).index) for path in out.glob("*.txt")}
    assert tables == {
        "cam.20261225T120000Z": [(1, -1), (2, -1), (26, -1)],
        "cam.20261225T120100Z": [(1, -1)],
    }
    assert "without tracks" in said and "unfinished or damaged: 3," in said
    assert len(yolo_labels(export("yolo")[0])) == 4
    assert "'cam': it is a live source" in export("yolo", "--images", status=2)[1]


def test_nothing_is_replaced_or_left_half_done(results, export, tmp_path, monkeypatch):
    def full(writer):
        raise OSError(28, "No space left on device")

    path = write_source(results, "a.mp4", [thing()])
    out, _ = export("yolo", out=results / "set")
    before = {path: path.read_bytes() for path in results.rglob("*.*")}
    for place in (out, results, path, results / "b.mp4.jsonl", results / ".videoinfer/x"):
        assert "cannot write" in export("coco", out=place, status=2)[1]
    assert before == {path: path.read_bytes() for path in results.rglob("*.*")}
    monkeypatch.setattr(YoloWriter, "finish", full)
    (empty := tmp_path / "empty").mkdir()
    assert "No space left" in export("yolo", out=empty, status=2)[1] and not any(empty.iterdir())
    assert not export("yolo", status=2)[0].exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["voc"], "unknown format 'voc'"),
        (["coco", "--below", "50"], "from 0 to 1"),
        (["coco", "--below", "nan"], "from 0 to 1"),
        (["coco", "--interval", "5"], "such as 30s"),
        (["coco", "--source", "a.mp"], "did you mean 'a.mp4'"),
        (["coco", "--unpixelated"], "needs --images"),
        (["coco", "--images"], "no ledger"),
    ],
)
def test_mistakes_are_named(flags, message, results, export):
    write_source(results, "a.mp4", [thing()])
    out, said = export(*flags, status=2)
    assert message in said and not out.exists()
