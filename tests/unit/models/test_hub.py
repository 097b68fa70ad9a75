"""Models by name, from a hub on this machine. Real exports are in system/test_hub_export.py."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import videoinfer as vi
from tests.fakes.hub import fake_hub
from tests.support import exports, jobs, words
from videoinfer.models import hub_export
from videoinfer.models.exporters import EXPORT_KEY
from videoinfer.models.hub import DEFAULT_INDEX_MODEL, model_path, pinned_name
from videoinfer.models.repository import HubName
from videoinfer.models.text_encoder import text_encoder


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with fake_hub(monkeypatch, tmp_path) as server:
        yield server


@pytest.fixture
def checkpoint(tmp_path):
    """A folder as transformers saves it."""
    path = exports.write(tmp_path / "checkpoint", exports.channel_means(), name="model.safetensors")
    return path.parent


@pytest.fixture
def exported(monkeypatch):
    """The sources that were given to an export, which only names its source."""
    sources = []

    def export(function, folder, source, while_waiting):
        assert (folder / "model.safetensors").is_file()
        sources.append(source)
        return source.encode()

    monkeypatch.setattr(hub_export, "_in_child", export)
    monkeypatch.setattr(hub_export, "find_spec", lambda name: True)
    return sources


def label_of(file):
    with vi.Model(file, device="cpu") as model:
        result = model.commit(np.full((8, 8, 3), 255, np.uint8)).result()
    return result.attributes["model"]["label"]


@pytest.mark.parametrize(
    ("text", "revision", "file"),
    [
        ("hf:org/a.b", None, None),
        ("hf:org/a.b@v1.0", "v1.0", None),
        ("hf:org/a.b@refs/pr/3", "refs/pr/3", None),
        ("hf:org/a.b/onnx/m.onnx", None, "onnx/m.onnx"),
        ("hf:org/a.b@v1/onnx/m.onnx", "v1", "onnx/m.onnx"),
        ("hf:org/a.b@refs/pr/3/m.onnx", "refs/pr/3", "m.onnx"),
        ("hf:org/a.b/onnx/m.onnx@v1", "v1", "onnx/m.onnx"),
    ],
)
def test_how_a_name_is_written(text, revision, file):
    assert HubName.parse(text) == ("org/a.b", revision, file)


@pytest.mark.parametrize("text", ["hf:", "hf:repo", "hf:org/repo@", "hf:org/repo/../m.onnx"])
def test_a_wrongly_written_name_is_refused(text):
    with pytest.raises(vi.ModelError, match="is written hf:org/repo"):
        vi.Model(text, device="cpu")


def test_a_file_comes_with_its_weights_and_configs_from_its_revision(hub, tmp_path):
    def push(gains):
        shutil.rmtree(folder := tmp_path / "repository", ignore_errors=True)
        model = exports.channel_means(gains=gains)
        path = exports.write(folder, model, name="onnx/model.onnx")
        onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
        return hub.push("org/repo", folder)

    first = push([1, 1, 1])
    assert label_of("hf:org/repo/onnx/model.onnx") == "blüe"
    push([9, 1, 1])
    assert label_of("hf:org/repo/onnx/model.onnx") == "red"
    hub.requests.clear()
    assert label_of(f"hf:org/repo@{first}/onnx/model.onnx") == "blüe"
    assert not hub.requests


def test_a_file_comes_with_its_settings_file(hub, checkpoint):
    path = exports.write(checkpoint, exports.channel_means(), name="onnx/model.onnx")
    path.with_suffix(".json").write_text('{"names": ["a", "b", "c"]}')
    hub.push("org/repo", checkpoint)
    assert label_of("hf:org/repo/onnx/model.onnx") == "c"


def test_a_hub_that_is_down_is_not_asked_for_each_file(hub, checkpoint, tmp_path, caplog):
    exports.write(checkpoint, exports.channel_means())
    hub.push("org/repo", checkpoint)
    assert label_of("hf:org/repo/model.onnx") == "blüe"
    shutil.rmtree(tmp_path / "hub-cache/models--org--repo/.no_exist")
    hub.is_down = True
    hub.requests.clear()
    assert label_of("hf:org/repo/model.onnx") == "blüe"
    assert {path.rpartition("/")[2] for path in hub.requests} == {"model.onnx", "model.json"}
    assert caplog.text.count("Going on without") == 1


def test_a_repository_is_exported_once_and_then_needs_no_hub(hub, checkpoint, exported):
    first = hub.push("org/repo", checkpoint)
    with ThreadPoolExecutor(2) as threads:
        [path] = set(threads.map(model_path, ["hf:org/repo", "hf:org/repo@main"]))
    assert exported == [path.read_text()] == [f"org/repo@{first}"]
    (checkpoint / "README.md").write_text("Newer")
    second = hub.push("org/repo", checkpoint)
    hub.requests.clear()
    assert model_path("hf:org/repo") == path and not hub.requests
    assert model_path(f"hf:org/repo@{second}").read_text() == f"org/repo@{second}"


def test_neither_code_nor_a_needless_pickle_is_fetched(hub, checkpoint, exported):
    for name in "modeling.py", "pytorch_model.bin":
        (checkpoint / name).write_text("unused")
    hub.push("org/repo", checkpoint)
    model_path("hf:org/repo")
    assert not [path for path in hub.requests if path.endswith((".py", ".bin"))]


def test_the_default_model_is_pinned(hub):
    with pytest.raises(vi.ModelError):
        model_path("detr-resnet-50")
    commit = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
    assert f"/facebook/detr-resnet-50/resolve/{commit}/model.safetensors" in hub.requests


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/gated", "Accept its terms at https://huggingface.co/org/gated.*hf auth login"),
        ("org/gated/model.onnx", "is gated.*HF_TOKEN"),
        ("org/absent", "no such repository"),
        ("org/repo@v9", "no branch, tag or commit 'v9'"),
        ("org/repo/other.onnx", "no such file"),
    ],
)
def test_a_refusal_says_what_to_do(hub, checkpoint, name, message):
    hub.push("org/repo", checkpoint)
    hub.gated.add("org/gated")
    with pytest.raises(vi.ModelError, match=message):
        vi.Model(f"hf:{name}", device="cpu")


def test_a_missing_extra_is_named_before_the_weights_are_fetched(hub, checkpoint, monkeypatch):
    hub.push("org/repo", checkpoint)
    monkeypatch.setattr(hub_export, "find_spec", lambda name: name != "transformers")
    with pytest.raises(vi.ModelError, match=r"needs transformers.*install 'videoinfer\[hub\]'"):
        model_path("hf:org/repo")
    assert not [path for path in hub.requests if "safetensors" in path]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2ForCausalLM"]}, "What can be exported"),
        ({"library": "other"}, "no model of transformers or timm"),
        (exports.CONFIG | {"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_other_kinds_of_model_are_refused(hub, checkpoint, exported, config, message):
    (checkpoint / "config.json").write_text(json.dumps(config))
    hub.push("org/repo", checkpoint)
    with pytest.raises(vi.ModelError, match=message):
        model_path("hf:org/repo")


def test_a_repository_of_onnx_files_says_to_name_one(hub, checkpoint, exported):
    (checkpoint / "model.safetensors").unlink()
    hub.push("org/repo", checkpoint)
    with pytest.raises(vi.ModelError, match=r"as in hf:org/repo/onnx/model\.onnx"):
        model_path("hf:org/repo")


@pytest.fixture
def image_text(hub, checkpoint, monkeypatch):
    """A repository whose exports are the towers of `words`, as other bytes each time."""
    (checkpoint / "config.json").write_text('{"model_type": "clip"}')
    (checkpoint / "tokenizer.json").write_text("{}")
    repository = SimpleNamespace(commit=hub.push("org/repo", checkpoint), exports=[], fault=None)

    def export(function, folder, source, while_waiting):
        is_text = function.endswith("text")
        if is_text and repository.fault:
            raise vi.ModelError(repository.fault)
        assert not is_text or (folder / "tokenizer.json").is_file()
        repository.exports.append(("text" if is_text else "image", source.partition("@")[2]))
        model = words.text_tower() if is_text else words.image_tower()
        model.metadata_props.add(key=EXPORT_KEY, value=json.dumps({"origin": "", "source": source}))
        model.producer_version = str(len(repository.exports))
        return model.SerializeToString()

    monkeypatch.setattr(hub_export, "_in_child", export)
    monkeypatch.setattr(hub_export, "find_spec", lambda name: True)
    return repository


def fingerprint_of(file, **settings):
    with vi.Model(file, device="cpu", **settings) as model:
        return model.fingerprint


def test_after_one_load_words_need_no_hub_under_either_name(hub, image_text, tmp_path):
    path, commit = model_path("hf:org/repo"), image_text.commit
    shutil.rmtree(tmp_path / "hub-cache")
    hub.requests.clear()
    assert (pinned := pinned_name("hf:org/repo")) == f"hf:org/repo@{commit}"
    assert model_path(pinned) == path
    assert text_encoder(pinned) and text_encoder("hf:org/repo")
    assert not hub.requests and image_text.exports == [("image", commit), ("text", commit)]


def test_a_pinned_name_outlasts_the_cache_and_the_branch(hub, image_text, checkpoint, tmp_path):
    fingerprint, pinned = fingerprint_of("hf:org/repo"), pinned_name("hf:org/repo")
    (checkpoint / "model.safetensors").write_text("Trained further")
    hub.push("org/repo", checkpoint)
    for cache in "cache", "hub-cache":
        shutil.rmtree(tmp_path / cache)
    image_text.exports.clear()
    assert text_encoder(pinned) and image_text.exports == [("text", image_text.commit)]
    assert fingerprint_of(pinned) == fingerprint
    assert fingerprint not in (fingerprint_of("hf:org/repo"), fingerprint_of(pinned, mean=0.5))


def test_a_text_tower_that_comes_later_is_of_its_image_towers_commit(
    hub, image_text, checkpoint, caplog
):
    image_text.fault = "no memory"
    path = model_path("hf:org/repo")
    assert "can take pictures, but no words: no memory" in caplog.text
    # Earlier versions kept nothing beside an export.
    (path.parent / "origin-1.txt").unlink()
    (checkpoint / "README.md").write_text("Newer")
    hub.push("org/repo", checkpoint)
    image_text.fault = None
    assert text_encoder("hf:org/repo")
    assert image_text.exports == [("image", image_text.commit), ("text", image_text.commit)]


def test_build_makes_a_text_tower_that_is_lacking(image_text):
    image_text.fault = "interrupted"
    tower = model_path("hf:org/repo").with_suffix(".text.onnx")
    image_text.fault = None
    result = jobs.command("build", "hf:org/repo", "--device", "cpu")
    assert f"with its text tower {tower}" in result.output and tower.exists()


def test_a_clip_without_a_tokenizer_still_embeds_pictures(hub, image_text, checkpoint):
    (checkpoint / "tokenizer.json").unlink()
    hub.push("org/repo", checkpoint)
    assert fingerprint_of("hf:org/repo")
    with pytest.raises(vi.ModelError, match=r"no tokenizer\.json"):
        fingerprint_of("hf:org/repo", prompts=["red", "green"])


def test_other_models_have_no_words_and_names_that_last(hub, checkpoint, exported, monkeypatch):
    exports.write(checkpoint, exports.channel_means())
    commit = hub.push("org/repo", checkpoint)
    model_path("hf:org/repo")
    shutil.rmtree(checkpoint.parent / "hub-cache")
    hub.requests.clear()
    assert text_encoder("hf:org/repo") is None and not hub.requests
    assert pinned_name("hf:org/repo/model.onnx") == f"hf:org/repo@{commit}/model.onnx"
    monkeypatch.chdir(checkpoint)
    assert pinned_name("model.onnx") == str(checkpoint / "model.onnx")


def test_the_default_index_model_is_pinned(hub):
    with pytest.raises(vi.ModelError):
        model_path(DEFAULT_INDEX_MODEL)
    assert "/resolve/7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed/config.json" in hub.requests[0]
