"""Exports by the real transformers, and our preprocessing against that library's."""

import json
import threading
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

import videoinfer as vi
from tests.conftest import ROOT, TEST_DATA, need
from tests.fakes.hub import fake_hub
from tests.support import exports, jobs, networks
from videoinfer.models.hub import model_path

SQUARE = {"height": 96, "width": 96}


@pytest.fixture(autouse=True)
def _needs_transformers():
    need(find_spec("transformers"), "transformers is not installed")


def test_resnet_50_names_the_bus(tmp_path):
    need((photo := TEST_DATA / "models/bus.jpg").exists(), f"there is no {photo}")
    model = "hf:microsoft/resnet-50"
    result = jobs.command("run", photo, "--model", model, "--out", tmp_path, "--device", "cpu")
    assert result.exit_code == 0, result.output
    [record] = jobs.records(tmp_path / "bus.jpg.jsonl")
    # As transformers answers.
    expected = {"label": "minibus", "score": pytest.approx(0.973, abs=0.02)}
    assert record["attributes"] == {"resnet-50": expected}


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """A repository whose model is in its own Python file. Gives the file that this would write."""
    classes = dict.fromkeys(["AutoConfig", "AutoModel"], "own.Model")
    config = {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    folder = tmp_path / "repository"
    exports.write(folder, exports.channel_means(), config, name="model.safetensors")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with fake_hub(monkeypatch, tmp_path) as hub:
        hub.push("org/own", folder)
        yield tmp_path / "ran"


def test_a_repositorys_own_code_is_not_run(own_code):
    with pytest.raises(vi.ModelError, match="own code is never run"):
        model_path("hf:org/own")
    assert not own_code.exists()


def test_closing_ends_an_export(own_code):
    (closing := threading.Event()).set()
    with pytest.raises(vi.ModelError, match="the pipeline is closing"):
        model_path("hf:org/own", closing)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Beit", {}),
        ("Bit", {"size": {"shortest_edge": 256}}),
        ("Blip", {}),
        ("ChineseCLIP", {}),
        ("CLIP", {}),
        ("ConditionalDetr", {"size": {"shortest_edge": 200, "longest_edge": 250}}),
        ("ConvNext", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("DeformableDetr", {"size": SQUARE}),
        ("DeiT", {}),
        ("Detr", {}),
        ("DPT", {}),
        ("DPT", {"keep_aspect_ratio": True, "ensure_multiple_of": 14, "size": SQUARE}),
        ("EfficientNet", {"resample": 2}),
        ("Levit", {}),
        ("MobileNetV1", {}),
        ("MobileNetV2", {}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("PoolFormer", {}),
        ("Pvt", {}),
        ("RTDetr", {}),
        ("Segformer", {}),
        ("Siglip", {}),
        ("ViT", {}),
        ("Yolos", {"size": {"shortest_edge": 200, "longest_edge": 333}}),
    ],
)
def test_the_input_is_what_the_image_processor_makes(tmp_path, family, options):
    import transformers

    op = networks.Builder()
    identity = op.model(["batch", 3, "height", "width"], [op("Identity", "images")])
    config = exports.CONFIG | {"architectures": ["AnyForSemanticSegmentation"]}
    path = exports.write(tmp_path, exports.named(identity, {"logits": [3, "h", "w"]}), config)
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**options)
    processor.save_pretrained(tmp_path)
    # With an output named, the settings do not stand alone.
    path.with_suffix(".json").write_text(json.dumps({"task": "raw", "output": "logits"}))
    picture = Image.open(ROOT / "videoinfer/models/astronaut.jpg").resize((533, 400))
    with vi.Model(path, device="cpu") as model:
        ours = model.commit(np.array(picture)).result().attributes["model"]["tensors"]["logits"]
    [theirs] = processor(picture, return_tensors="np")["pixel_values"]
    assert ours.shape == theirs.shape
    # The library rounds to whole levels between its steps.
    assert np.abs(ours - theirs).mean() < np.ptp(theirs) / 255 / 2
