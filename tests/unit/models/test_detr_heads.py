"""Softmax and sigmoid DETRs are told apart, or refused."""

import json

import numpy as np
import pytest

import videoinfer as vi
from tests.support import networks
from videoinfer.models.loading import OnnxModel
from videoinfer.models.model_file import ModelFile

RANDOM = np.random.default_rng(0)
BOXES = RANDOM.uniform(0.1, 0.9, (100, 4))
IMAGENET = (0.485, 0.456, 0.406)
PLAIN = {"std": [1, 1, 1]}


def logits(count, last=None):
    """What queries answer for a blank image."""
    table = RANDOM.uniform(-9, -4, (100, count))
    if last is not None:
        table[:, -1] = last
    return table


@pytest.fixture
def describe(tmp_path):
    def load(outputs, modules=(), metadata=None, **settings):
        model = networks.answering(
            list(outputs.values()), metadata={"videoinfer": "{}"} | (metadata or {})
        )
        networks.rename_outputs(model, outputs)
        for node, module in zip(model.graph.node, modules, strict=False):
            node.name = f"/encoder/{module}.0/Conv"
        path = networks.save(model, tmp_path / "net.onnx")
        return OnnxModel(ModelFile(vi.model(path, **settings), path, "auto"), 1).info.task

    return load


def reading(task):
    return task.settings.head, len(task.names), task.settings.mean


@pytest.mark.parametrize("count", [1, 2, 3, 4, 80])
@pytest.mark.parametrize("last", [None, -2])
def test_rt_detr_and_rf_detr_are_known_by_their_names(describe, count, last):
    names = [f"class {number}" for number in range(count)]
    outputs = {"logits": logits(count, last), "pred_boxes": BOXES}
    task = describe(outputs, ["fpn_blocks", "pan_blocks"], names=names)
    assert reading(task) == ("sigmoid_detr", count, None)
    # Its boxes can leave the input.
    task = describe({"dets": BOXES * 1.3 - 0.2, "labels": logits(count, last)}, names=names)
    assert reading(task) == ("sigmoid_detr", count, IMAGENET)


def test_only_rf_detrs_metadata_shows_that_its_spare_logit_is_the_last(describe):
    outputs, names = {"dets": BOXES, "labels": logits(3)}, ["a", "b"]
    with pytest.raises(vi.ModelError, match="Add a name for the background"):
        describe(outputs, names=names)
    said = {"task": "detect", "means": IMAGENET, "stds": IMAGENET, "num_classes": 2}
    task = describe(outputs, metadata={"rfdetr_inference": json.dumps(said)}, names=names)
    assert task.names == ("a", "b")


@pytest.mark.parametrize(
    ("table", "settings", "expected"),
    [
        (logits(2, last=4), {}, ("detr", 1, IMAGENET)),
        (logits(4, last=4), {}, ("detr", 3, IMAGENET)),
        (logits(92, last=-1), {}, ("detr", 91, IMAGENET)),
        (logits(3, last=-1), {"names": ["a", "b"]}, ("detr", 2, IMAGENET)),
        (logits(2, last=-1), {"names": ["a", "b"], **PLAIN}, ("sigmoid_detr", 2, None)),
        (logits(91), {"mean": IMAGENET}, ("sigmoid_detr", 91, IMAGENET)),
        (logits(1), {"head": "sigmoid_detr"}, ("sigmoid_detr", 1, None)),
    ],
)
def test_other_detrs_are_known_by_their_values(describe, table, settings, expected):
    assert reading(describe({"logits": table, "pred_boxes": BOXES}, **settings)) == expected


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (logits(91), {}, "which kind of DETR.*mean and std"),
        (logits(2, last=-1), PLAIN, "which kind of DETR"),
        (logits(3, last=-12), {"names": ["a", "b"], **PLAIN}, "which kind of DETR"),
        (logits(3, last=4), {"names": ["a", "b", "c"], **PLAIN}, "which kind of DETR"),
        (logits(3, last=4), {"head": "sigmoid_detr"}, "Set head to detr"),
        (logits(3, last=-12), {"head": "detr"}, "Set head to sigmoid_detr"),
        (np.exp(logits(3)), {"head": "sigmoid_detr"}, "without its last sigmoid"),
    ],
)
def test_a_doubtful_detr_is_refused(describe, table, settings, message):
    with pytest.raises(vi.ModelError, match=message):
        describe({"logits": table, "pred_boxes": BOXES}, **settings)


def test_a_list_that_shows_no_box_must_say_its_unit(describe):
    outputs = {"labels": np.zeros(9), "boxes": np.zeros((9, 4)), "scores": np.zeros(9)}
    with pytest.raises(vi.ModelError, match="Set normalized_boxes"):
        describe(outputs, names=["a"])
    assert describe(outputs, names=["a"], normalized_boxes=True).head.normalized
