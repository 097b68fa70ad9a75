"""`videoinfer eval`: its figures, and data sets as their tools write them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import videoinfer as vi
from tests.support import detectors, networks
from tests.support.jobs import command, records
from videoinfer.tools.evaluation import read_dataset
from videoinfer.tools.evaluation.dataset import Dataset, Label, LabelledImage, Rle
from videoinfer.tools.evaluation.placement import Placement

GUIDE = Path(__file__).parents[3] / "docs/guides/accuracy.md"
CAR, LIGHT = [8, 8, 16, 16], [40, 32, 16, 24]
CAR_ROW = "0 0.25 0.25 0.25 0.25"


def write(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        Image.new("RGB", (64, 64)).save(path)
    else:
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def coco(files=("a.png",), **annotation):
    return {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(files)],
        "categories": [{"id": 0, "name": "car"}],
        "annotations": [{"image_id": 0, "category_id": 0, "bbox": CAR} | annotation],
    }


def yolo(folder, rows=CAR_ROW, config="names: [car]\nval: images/val"):
    write(folder / "images/val/a.png")
    write(folder / "labels/val/a.txt", rows)
    return write(folder / "data.yaml", config)


def evaluate(model, data, *flags, status=0):
    result = command("eval", model, "--data", data, "--json", *flags)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if status < 2 else result.stderr


@pytest.fixture(scope="module")
def lister(tmp_path_factory):
    """A sure car, a false one, a faint traffic light and a dog, in every image."""
    rows = [[8, 8, 24, 24, 0.9, 0], [40, 0, 60, 9, 0.5, 0], [40, 32, 56, 56, 0.1, 1]]
    model = networks.box_lister([*rows, [0, 40, 9, 60, 0.8, 2]], ("car", "traffic light", "dog"))
    return networks.save(model, tmp_path_factory.mktemp("lister") / "lister.onnx")


@pytest.fixture
def roboflow(tmp_path):
    """Ids from 0, a dummy category, no areas, and a class that the model lacks."""
    data, names = coco(["a.png", "b.png"]), ["things", "Car", "Traffic_Light", "[cat]"]
    data["categories"] = [{"id": n, "name": name} for n, name in enumerate(names)]
    data["annotations"] = [
        {"id": 0, "image_id": image, "category_id": category, "bbox": box}
        for image in (0, "1")
        for category, box in ((1, CAR), ("2", LIGHT), (3, CAR))
    ]
    write(tmp_path / "a.png"), write(tmp_path / "b.png")
    return write(tmp_path / "_annotations.coco.json", data)


def test_it_scores_as_in_training_and_as_a_plain_run(each_device, lister, roboflow):
    report = evaluate(lister, roboflow, *(f"--{key}={v}" for key, v in each_device.items()))
    keys = "confidence", "map", "map50", "precision", "recall"
    assert [report[key] for key in keys] == [0.001, 1, 1, 0.6667, 1]
    assert [report["run"][key] for key in keys] == [0.25, 0.5, 0.5, 0.5, 0.5]
    best = {name: own["suggested"]["confidence"] for name, own in report["classes"].items()}
    assert best == pytest.approx({"car": 0.7, "traffic light": 0.05}, abs=0.002)
    assert (report["only_in_data"], report["only_in_model"]) == ({"[cat]": 2}, ["dog"])


def test_a_confidence_leaves_the_figures_of_a_plain_run(lister, roboflow):
    text = command("eval", lister, "--data", roboflow, "--confidence", 0.6).stdout
    assert re.search(r"scored +0.6 +0.500 +0.500 +1.000 +0.500", text)
    assert re.search(r"a plain run +0.25 +0.500 +0.500 +0.500 +0.500", text)
    assert "2 label(s) of [cat]" in text and "classes of the model: dog" in text


def test_the_guides_rule_applies_each_confidence(lister, tmp_path):
    [script] = re.findall(r"```lua\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    script = script.replace("best.onnx", str(lister)).replace("0.42", "0.7")
    with vi.Pipeline(vi.Graph.from_lua(write(tmp_path / "a.lua", script)), device="cpu") as run:
        run.add_source(write(tmp_path / "a.png"))
        assert [list(result.objects.labels) for result in run] == [["car", "dog"]]


@pytest.mark.parametrize(
    ("task", "kind", "key"), [("segment", "segm", "masks"), ("pose", "keypoints", "keypoints")]
)
def test_it_equals_pycocotools_on_a_runs_records(tmp_path, task, kind, key):
    """The labels are some of the objects, moved a little, and some of them crowds."""
    model = networks.save(detectors.ultralytics(task), tmp_path / "model.onnx")
    random, data = np.random.default_rng(0), coco([f"{n}.png" for n in range(4)])
    data |= {"annotations": [], "categories": [{"id": n, "name": c} for n, c in enumerate("abc")]}
    (tmp_path / "images").mkdir()
    for image in data["images"]:
        image |= {"width": 96, "height": 96}
        pixels = random.integers(0, 256, (32, 32, 3), np.uint8).repeat(3, 0).repeat(3, 1)
        Image.fromarray(pixels).save(tmp_path / "images" / image["file_name"])
    assert not command(
        "run", tmp_path / "images", "--model", model, "--out", tmp_path / "o"
    ).exit_code
    found = []
    for number in range(4):
        for item in records(tmp_path / f"o/{number}.png.jsonl")[0]["objects"]:
            box = np.array(item["box"]) - [0, 0, *item["box"][:2]]
            entry = {"image_id": number, "category_id": item["class_id"], "bbox": box.tolist()}
            label = entry | {"bbox": (box + random.uniform(0, 7, 4)).tolist(), "area": 200}
            if task == "pose":
                entry["keypoints"] = np.ravel(item["keypoints"]).tolist()
                moved = entry["keypoints"] + random.uniform(0, 12, 6)
                label |= {"keypoints": moved.tolist(), "num_keypoints": 2}
            else:
                entry["segmentation"] = item["mask"]
                pixels = coco_masks.decode(item["mask"])
                pixels[: random.integers(40)] = 0
                counts = coco_masks.encode(pixels)["counts"].decode()
                label["segmentation"] = {"size": [96, 96], "counts": counts}
            found.append(entry | {"score": item["score"]})
            if random.random() < 0.7:
                label |= {"id": len(found), "iscrowd": int(random.random() < 0.1)}
                data["annotations"].append(label)
    report = evaluate(model, write(tmp_path / "labels.json", data))

    for own, name in (report, "bbox"), (report[key], kind):
        truth = COCO(tmp_path / "labels.json")
        evaluator = COCOeval(truth, truth.loadRes(found), name)
        evaluator.params.kpt_oks_sigmas = np.full(2, 0.5)
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
        assert 0.05 < own["map"] < 0.9
        assert [own["map"], own["map50"]] == pytest.approx(evaluator.stats[:2], abs=0.0001)
    assert report["confidence"] == pytest.approx(0.6) and "above 0.6" in report["notes"][-1]


def test_scores_that_are_equal_in_records_rank_by_the_images_id(tmp_path):
    """Both images have both objects. The weaker is right in the image with the lower id."""
    rows = [[40, 0, 60, 9, 0.99992, 0], [8, 8, 24, 24, 0.99991, 0]]
    model = networks.save(networks.box_lister(rows, ("car",)), tmp_path / "model.onnx")
    data = coco([write(tmp_path / name).name for name in ("a.png", "b.png")])
    data["images"].reverse()
    assert evaluate(model, write(tmp_path / "labels.json", data))["map"] == 0.5


def test_a_crowded_image_is_scored_whole(tmp_path):
    cells = [(5 * x, 5 * y) for x, y in np.ndindex(12, 12)]
    lister = networks.box_lister([[x, y, x + 4, y + 4, 0.9, 0] for x, y in cells], ("car",))
    rows = "\n".join(f"0 {(x + 2) / 64} {(y + 2) / 64} 0.0625 0.0625" for x, y in cells)
    report = evaluate(networks.save(lister, tmp_path / "model.onnx"), yolo(tmp_path, rows))
    assert report["map"] == 1 and "limit of 100" in report["notes"][0]
    write(tmp_path / "model.json", {"max_objects": 72})
    result = command("eval", tmp_path / "model.onnx", "--data", tmp_path / "data.yaml")
    assert "144 labels, but max_objects is 72" in result.output and "Raise" not in result.output


def test_images_that_are_missing_or_damaged_are_listed(lister, tmp_path):
    data = yolo(tmp_path)
    write(tmp_path / "images/val/background.png")
    write(tmp_path / "images/val/broken.jpg", "no picture")
    for name in "broken", "gone", "classes":
        write(tmp_path / f"labels/val/{name}.txt", "car" if name == "classes" else CAR_ROW)
    report = evaluate(lister, data, status=1)
    assert [Path(path).stem for path in report["skipped"]] == ["broken", "gone"]
    assert (report["images"], report["labels"], report["precision"]) == (2, 1, 0.25)
    assert "background.png" in report["notes"][0]


def test_a_classifier_is_scored_on_folders(colour_model, tmp_path):
    colours = {"Red/a": "red", "Red/more/b": "blue", "green/c": "lime", "pink/d": "red"}
    for name, colour in colours.items():
        Image.new("RGB", (16, 16), colour).save(write(tmp_path / f"val/{name}.png"))
    write(tmp_path / "train/red/a.png")
    report = evaluate(colour_model, tmp_path)
    assert (report["top1"], report["top5"], report["only_in_data"]) == (0.6667, 1, {"pink": 1})
    assert [own["top1"] for own in report["classes"].values()] == [0.5, 1]
    assert re.search(
        r"all +3 +0.667 +1.000", command("eval", colour_model, "--data", tmp_path).stdout
    )


@pytest.mark.parametrize(
    ("folders", "classes"),
    [("train/a test/b", "b"), ("valid/a", "a"), ("train bus", "bus train"), ("valid x", "valid x")],
)
def test_splits_are_told_from_classes(tmp_path, folders, classes):
    for folder in folders.split():
        write(tmp_path / folder / "a.png")
    assert read_dataset(tmp_path).names == classes.split()


def test_other_spellings_of_a_class_match():
    def matches(names, model_names):
        images = [LabelledImage(Path(), [Label(name)]) for name in names]
        return Dataset(images, names).match(model_names)

    same = {"Sofa": "couch", "tv": "tvmonitor", "tench": "tench, Tinca tinca", "crane": "crane"}
    same |= {"t-shirt.": "T shirt"}
    others = ["Crane", "jay, bird", "jay, toy", "A"]
    assert matches([*same, "jay", "A-"], [*others, *same.values()]) == same
    data = Dataset([LabelledImage(Path(), [Label("car"), Label("Car")])], ["car", "Car"])
    assert data.match(["car"]) == {"car": "car", "Car": "car"} and "car, Car" in data.notes[0]
    ids, names = [f"n{n:08}" for n in range(1000)], [f"class {n}" for n in range(1000)]
    assert matches(ids[::-1], ["background", *names]) == dict(zip(ids, names, strict=True))
    with pytest.raises(vi.SettingsError, match="set `names`"):
        matches(ids[:10], names)


def test_what_cannot_be_scored_is_refused(lister, colour_model, tmp_path):
    data = yolo(tmp_path, config="names: [van]\nval: images/val")
    embedder = networks.save(networks.texture_embedder(), tmp_path / "embedder.onnx")
    assert re.search("have van.*has car, traffic light, dog", evaluate(lister, data, status=2))
    assert "task embed, which cannot be scored" in evaluate(embedder, data, status=2)
    assert "is a classifier" in evaluate(colour_model, data, status=2)
    assert "finds objects" in evaluate(lister, tmp_path, status=2)


@pytest.mark.parametrize(
    ("file", "name", "image"),
    [
        ("annotations/person_keypoints_val2017.json", "a.png", "val2017/a.png"),
        ("annotations/instances_default.json", "a.png", "images/default/a.png"),
        ("annotations/instances_default.json", "day/a.png", "images/day/a.png"),
        ("labels.json", "a.png", "data/a.png"),
        ("val_labels.json", "cafe\u0301/a.png", "val/caf\xe9/a.png"),
        ("result.json", "images\\1\\a.png", "images/1/a.png"),
        ("result.json", "/label-studio/data/media/upload/1/a.png", "images/a.png"),
    ],
)
def test_each_tools_images_are_found(tmp_path, file, name, image):
    path = write(tmp_path / "set" / file, coco([name]))
    with pytest.raises(vi.SettingsError, match="--images"):
        read_dataset(path)
    write(tmp_path / "set/train2017/a.png")
    assert write(tmp_path / "set" / image) == read_dataset(path).images[0].path
    assert write(tmp_path / "b/c/a.png") == read_dataset(path, tmp_path / "b/c").images[0].path


def test_other_images_of_the_same_names_are_not_taken(tmp_path):
    names = "a.png", "b.png", "c.png"
    others = [write(tmp_path / "images" / name) for name in names]
    own = [write(tmp_path / "images/val" / name) for name in names]
    own[0].unlink()
    data = read_dataset(write(tmp_path / "annotations/instances_val.json", coco(names)))
    assert [image.path for image in data.images] == own
    data = read_dataset(write(tmp_path / "a.json", coco(map(str, others))), own[0].parent)
    assert [image.path for image in data.images] == own


def test_ultralytics_folder_of_data_sets_is_searched(tmp_path):
    yolo(tmp_path / "datasets/coco8")
    for path in "coco8", "../datasets/coco8":
        config = write(tmp_path / "coco8.yaml", f"path: {path}\nval: images/val\nnames: [car]")
        assert len(list(read_dataset(config).labels())) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 7}, "image_id 7"),
        ({"category_id": "x"}, "category_id 'x'"),
        ({"bbox": [1, 2, 3]}, "four numbers"),
        ({"bbox": [1, 2, 3, float("nan")]}, r"annotations\[0\].bbox\[3\]"),
        ({"bbox": [0.1, 0.1, 0.5, 0.5]}, "fractions"),
        ({"keypoints": [1, 2]}, "visibility"),
    ],
)
def test_a_faulty_annotation_is_named(tmp_path, change, message):
    write(tmp_path / "a.png")
    with pytest.raises(vi.SettingsError, match=message):
        read_dataset(write(tmp_path / "labels.json", coco(**change)))


@pytest.mark.parametrize(
    "config",
    [
        "names: {1: 007, 0: no}\nval: [images/val]\ntest:\ndownload: exit 1",
        "\ufeffnames: [no, 007]\r\nnc: 2\r\nval: ../images/val\r\n",
        "names: [no, 007]\npath: /content/set\nvalid: images\\val",
        "names: [no, 007]\npath: images\nval: val",
        "names: [no, 007]\nval: val.txt",
        "names: [no, 007]\npath: .\nValidation: val.txt",
    ],
)
def test_each_spelling_of_a_yolo_data_set_is_read(tmp_path, config):
    rows = "\ufeff0\t0.25 0.25  0.25 0.25 0.9\r\n\r\n1.0 0 0 0.5 0 0.5 1 0.7\r\n"
    write(tmp_path / "val.txt", "./images/val/a.png\r\n\r\n")
    [image] = read_dataset(yolo(tmp_path, rows, config)).images
    triangle = 0, 0, 0.5, 0, 0.5, 1
    assert image.labels == [
        Label("no", (0.125, 0.125, 0.375, 0.375)),
        Label("007", triangle, [triangle]),
    ]
    moved = (tmp_path / "images/val").rename(tmp_path / "moved")
    [found] = read_dataset(tmp_path / "data.yaml", moved).images
    assert (found.path, found.labels) == (moved / "a.png", image.labels)


def test_a_file_in_another_encoding_is_read_or_named(tmp_path):
    config = "names: [Stra\u00dfe]\nval: images/val"
    path = yolo(tmp_path, CAR_ROW, config)
    path.write_text(config, "utf-16")
    assert read_dataset(path).names == ["Stra\u00dfe"]
    (tmp_path / "labels/val/a.txt").write_text(CAR_ROW, "utf-16")
    with pytest.raises(vi.SettingsError, match=r"a\.txt is not text in UTF-8"):
        read_dataset(path)
    path.write_text(config, "cp1252")
    with pytest.raises(vi.SettingsError, match=r"data\.yaml is not text in UTF-8"):
        read_dataset(path)


@pytest.mark.parametrize(("depth", "points"), [(3, "0.5 0.25 2 0 0 0"), (2, "0.5 0.25 0 0")])
def test_yolo_keypoints(tmp_path, depth, points):
    config = f"names: [car]\ntest: images/val\nkpt_shape: [2, {depth}]"
    [image] = read_dataset(yolo(tmp_path, f"{CAR_ROW} {points}", config), split="test").images
    entry = Placement(image, 200, 100).annotation(image.labels[0], "keypoints", 2)
    assert (list(entry["keypoints"]), entry["num_keypoints"]) == ([100, 25, 2, 0, 0, 0], 1)
    with pytest.raises(vi.SettingsError, match="For --split it has: test"):
        read_dataset(tmp_path / "data.yaml")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1 0.5 0.5 0.1 0.1", "class 1 is not among"),
        ("0 320 240 20 20", "320 is not a fraction"),
        ("0 0,5 0,5 0,1 0,1", "'0,5' is not a number"),
        ("0 0.5 0.5", "needs 5 numbers"),
        (f"{CAR_ROW} 0.5 0.5 2 0.5 0.5 2", "needs kpt_shape"),
    ],
)
def test_a_faulty_row_is_named(tmp_path, row, message):
    with pytest.raises(vi.SettingsError, match=rf"a\.txt:2: .*{message}"):
        read_dataset(yolo(tmp_path, f"{CAR_ROW}\n{row}"))
    (tmp_path / "labels/val/a.txt").unlink()
    with pytest.raises(vi.SettingsError, match="has a label file"):
        read_dataset(tmp_path / "data.yaml")


@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
def test_labels_follow_the_files_size_and_rotation(tmp_path, orientation):
    """They were drawn on the stored pixels, at half the size."""
    drawn, exif = np.zeros((20, 30), np.uint8, order="F"), Image.Exif()
    drawn[2:8, 4:14], exif[0x112] = 1, orientation
    Image.fromarray(drawn.repeat(2, 0).repeat(2, 1)).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as file:
        upright = ImageOps.exif_transpose(file)
    expected = coco_masks.encode(np.asfortranarray(upright))
    placement = Placement(LabelledImage(tmp_path / "a.png", [], (30, 20)), *upright.size)
    runs = Rle((20, 30), [82, *[6, 14] * 9, 6, 332])
    compressed = Rle((20, 30), coco_masks.encode(drawn)["counts"].decode())
    for mask in runs, compressed, [[4, 2, 14, 2, 14, 8, 4, 8]]:
        entry = placement.annotation(Label("a", (4, 2, 14, 8), mask, area=60), "segm", 0)
        assert entry["bbox"] == pytest.approx(coco_masks.toBbox(expected))
        assert (entry["segmentation"], entry["area"]) == (expected, 240)
    for counts in [82, 6], [82, 600], "23", "":
        with pytest.raises(vi.SettingsError, match="do not fill"):
            placement.annotation(Label("a", mask=Rle((20, 30), counts)), "segm", 0)
    with pytest.raises(vi.SettingsError, match="labels are for 30x30"):
        Placement(LabelledImage(tmp_path / "a.png", [], (30, 30)), *upright.size)
