"""Decoding CTC outputs, through the kernel and on the CPU."""

import numpy as np
import pytest

import videoinfer as vi
from tests.support import networks
from tests.support.tasks import run_task
from videoinfer.errors import ModelError

STEPS = 12


def outputs(classes, *lines, blank=0):
    """Probabilities of a blank image, which the probe sees, and then of each line's classes."""
    padded = [[*line, *[blank] * (STEPS - len(line))] for line in ((), *lines)]
    return np.where(np.eye(classes)[padded], 0.8, 0.2 / (classes - 1)).astype(np.float32)


def texts(stream, output, **settings):
    empty, *readings = run_task(stream, "text", [np.ascontiguousarray(output)], **settings)
    assert empty == {"text": "", "score": 0}
    return [reading["text"] for reading in readings]


@pytest.mark.parametrize("form", ["probabilities", "half", "logits", "classes first"])
def test_repeats_and_blanks_are_dropped(stream, form):
    names = [*"07犬", *map(chr, range(0x4E00, 0x4F00))]
    output = outputs(261, [1, 1, 0, 1, 2, 2, 260, 3, 0, 0, 259, 260])
    output[1, 0] = outputs(261, [1])[1, 0] / 2 + 0.5 * np.eye(261)[1]
    output = {
        "probabilities": output,
        "half": output.astype(np.float16),
        "logits": np.log(output) + 90,
        "classes first": np.ascontiguousarray(output.transpose(0, 2, 1)),
    }[form]
    _, reading = run_task(stream, "text", [output], names=names)
    assert reading == {"text": "007 犬仿", "score": pytest.approx((0.9 + 6 * 0.8) / 7, abs=1e-3)}


def test_the_blank_is_first_or_last_and_may_be_among_the_names(stream):
    assert texts(stream, outputs(4, [1, 0, 3]), names="abc") == ["ac"]
    assert texts(stream, outputs(4, [1, 0, 3]), names="-abc") == ["ac"]
    assert texts(stream, outputs(4, [0, 3, 0, 2], blank=3), names="abc") == ["aac"]
    assert texts(stream, outputs(4, [0, 3, 0, 2], blank=3), names="abc-") == ["aac"]


def test_labels_leave_the_next_best_character(stream):
    output = outputs(4, [1, 2])
    output[1, 0] = 0.05, 0.5, 0.05, 0.4
    assert texts(stream, output, names="O70") == ["O7"]
    assert texts(stream, output, names="O70", labels=["0", "7"]) == ["07"]


def test_hebrew_is_given_in_the_order_of_reading(stream):
    assert texts(stream, outputs(7, [4, 5, 6, 3, 2, 1]), names="אבג12") == ["אבג 12"]


@pytest.mark.parametrize(("names", "message"), [(None, "set names"), ("ab", "Correct names")])
def test_names_that_do_not_fit_are_refused(stream, names, message):
    with pytest.raises(ModelError, match=message):
        texts(stream, outputs(40), names=names)


@pytest.mark.parametrize("batch", ["batch", 1])
def test_a_crnn_may_give_its_steps_before_its_batch(tmp_path, batch):
    op, (blank, line) = networks.Builder(), outputs(4, [1, 0, 1, 3])
    brightness = op("Relu", op("Sub", op("ReduceMean", "images", axes=[1, 2, 3]), op.constant(0.5)))
    shown = op("Mul", op("Reshape", brightness, op.integers(1, -1, 1)), op.constant(2))
    steps = op("Mul", shown, op.constant((line - blank)[:, None]))
    model = op.model([batch, 1, 32, 96], [op("Add", steps, op.constant(blank[:, None]))])
    path = networks.save(model, tmp_path / "crnn.onnx")
    with vi.Model(path, device="cpu", task="text", names="abc", batch_size=2) as reader:
        results = [reader.commit(np.full((32, 96, 3), level, np.uint8)) for level in (255, 0)]
        answers = [result.result().attributes for result in results]
    assert answers == [{"crnn": {"text": "aac", "score": 0.8}}, {}]
