"""Words: the text encoder, and the setting `prompts`. See also system/test_hub_text.py."""

import json
import shutil

import numpy as np
import onnx
import pytest

import videoinfer as vi
from tests.support import clips, exports, networks, words
from videoinfer.models.text_encoder import text_encoder

COLOURS = ["a red thing", "a green thing", "a blue thing"]


@pytest.fixture
def model(tmp_path):
    return words.write_model(tmp_path / "model")


def picture(*paints):
    """Stripes of equal width."""
    row = np.repeat([words.PAINTS[paint] for paint in paints], 48 // len(paints), axis=0)
    return np.tile(row.astype(np.uint8), (16, 1, 1))


def answer(file, *paints, **settings):
    with vi.Model(file, **{"device": "cpu"} | settings) as loaded:
        return loaded.commit(picture(*paints)).result().attributes.get(file.stem)


def test_texts_become_unit_vectors_in_their_order(model):
    texts = ["red", "Green!", " blue\n"] * 4
    vectors = text_encoder(str(model)).encode(texts)
    assert vectors.dtype == np.float32
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
    assert vectors[:, :3].argmax(axis=1).tolist() == [0, 1, 2] * 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no words"),
        (" ?! ", "has no words"),
        ("red " * words.MAX_TOKENS, "too long.*16 tokens"),
        ("r" * 10**7, "too long"),
        ("caf\udce9", "not valid UTF-8"),
    ],
    ids=range(5),
)
def test_a_text_that_cannot_be_read_is_refused(model, text, message):
    with pytest.raises(vi.SettingsError, match=message):
        text_encoder(str(model)).encode(["red", text])


def test_a_model_without_a_text_tower_has_no_words(colour_model, shapes_model):
    for file in colour_model, shapes_model:
        assert text_encoder(str(file)) is None
        with pytest.raises(vi.SettingsError, match=rf"no text tower.*{file.stem}\.text\.onnx"):
            vi.Model(file, device="cpu", prompts=COLOURS)


def test_a_wrong_text_tower_is_refused(model, colour_model):
    onnx.save(words.text_tower(is_another=True), model.with_suffix(".text.onnx"))
    with pytest.raises(vi.ModelError, match=r"not of one model: .* gives other vectors"):
        answer(model, "red", prompts=COLOURS)
    assert "embedding" in answer(model, "red")
    networks.save(networks.texture_embedder(), model)
    with pytest.raises(vi.ModelError, match=r"not of one model: .* 24 values and 8"):
        answer(model, "red", prompts=COLOURS)
    shutil.copy(colour_model, model.with_suffix(".text.onnx"))
    with pytest.raises(vi.ModelError, match="is no text tower"):
        answer(model, "red", prompts=COLOURS)


def test_scores_are_a_softmax_of_the_models_logits(model, each_device):
    paints = "green", "green", "green", "red", "red", "blue"
    cosines = text_encoder(str(model)).encode(COLOURS) @ answer(model, *paints)["embedding"]
    shares = np.exp(words.LOGIT_SCALE * cosines) / np.exp(words.LOGIT_SCALE * cosines).sum()
    found = answer(model, *paints, prompts=COLOURS, top_k=2, **each_device)
    assert [item["label"] for item in found["top"]] == ["a green thing", "a red thing"]
    assert [item["score"] for item in found["top"]] == pytest.approx(shares[[1, 0]], abs=1e-3)
    assert shares[0] > 0.003


def test_names_labels_and_confidence_work_as_for_any_classifier(model):
    settings = {"prompts": COLOURS, "names": ["r", "g", "b"], "task": "classify"}
    assert answer(model, "red", **settings) == {"label": "r", "score": 1}
    assert answer(model, "red", **settings, labels="g") == {"label": "g", "score": 0}
    assert answer(model, "grey", **settings, confidence=0.5) is None


def test_prompts_can_be_scored_each_by_itself(model):
    found = answer(model, "red", "blue", prompts=COLOURS, multi_label=True, confidence=0.6)
    assert {item["label"] for item in found["top"]} == {"a red thing", "a blue thing"}
    assert found["top"][1]["score"] > 0.99
    assert answer(model, "red", prompts="red") == {"label": "red", "score": 1}
    # The model's own probability, with its bias.
    assert answer(model, "red", prompts="red", activation="sigmoid")["score"] == 0.9889
    assert answer(model, "green", prompts="red", activation="sigmoid") is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompts": []}, "prompts cannot be"),
        ({"prompts": ["red", ""]}, "prompts: the text '' has no words"),
        ({"prompts": ["red", "Red."]}, "'red' and 'Red.' read the same"),
        ({"prompts": COLOURS, "names": ["r"]}, "3 prompts and 1 names"),
        ({"prompts": COLOURS, "labels": ["red thing"]}, "did you mean 'a red thing'"),
        ({"prompts": COLOURS, "task": "raw"}, "no use for prompts"),
    ],
)
def test_wrong_prompts_are_refused(model, settings, message):
    with pytest.raises(vi.SettingsError, match=message):
        vi.Model(model, device="cpu", **settings)


def test_the_fingerprint_covers_the_prompts_and_the_text_tower(model):
    def fingerprint(**settings):
        with vi.Model(model, device="cpu", **settings) as loaded:
            return loaded.fingerprint

    plain, prompted = fingerprint(), fingerprint(prompts=COLOURS)
    assert len({plain, prompted, fingerprint(prompts=COLOURS[:2])}) == 3
    assert fingerprint(prompts=set(COLOURS)) == fingerprint(prompts=sorted(COLOURS))
    onnx.save(words.text_tower(logit_bias=-5), model.with_suffix(".text.onnx"))
    assert fingerprint() == plain and fingerprint(prompts=COLOURS) != prompted


def test_a_text_tower_does_not_hide_its_models_config(tmp_path):
    image_tower = exports.named(words.image_tower(), {"image_embeds": [words.LENGTH]})
    config = {"model_type": "clip", "architectures": ["CLIPModel"]}
    processor = exports.PROCESSOR | {"do_normalize": False}
    path = exports.write(tmp_path, image_tower, config, processor, name="mine.onnx")
    onnx.save(words.text_tower(), tmp_path / "mine.text.onnx")
    assert answer(path, "blue", prompts=COLOURS)["label"] == "a blue thing"


def test_a_script_runs_two_sets_of_prompts(model, shapes_model, tmp_path, each_device):
    """They share an engine, and so batches."""
    model.with_suffix(".json").write_text(json.dumps({"prompts": COLOURS}))
    (script := tmp_path / "graph.lua").write_text(f"""
        local colour = vi.model {{ file = "{model}" }}
        local shape = vi.model {{ file = "{model}", prompts = {{ "a patch", "a rectangle" }} }}
        local detector = vi.model {{ file = "{shapes_model}" }}
        function graph(stream)
          local objects = stream:infer(detector):track()
          objects:infer(shape, {{ name = "shape" }})
          objects:infer(colour, {{ name = "colour", keep = "vote", every = 3 }})
          objects:where {{ label = "patch" }}:infer(shape, {{ name = "again" }})
        end""")
    clip = clips.Clip(frames=8).write(tmp_path / "a.mp4")
    with vi.Pipeline(vi.Graph.from_lua(script), **each_device) as pipeline:
        pipeline.add_source(clip)
        *_, last = pipeline
    found = {
        label: [(values[row] or {}).get("label") for _, values in sorted(attributes.items())]
        for attributes in [last.objects.attributes]
        for row, label in enumerate(last.objects.labels)
    }
    assert found == {
        "rectangle": [None, "a red thing", "a rectangle"],
        "patch": ["a patch", "a green thing", "a patch"],
    }
