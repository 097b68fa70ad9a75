"""Tiny seeded CLIPs and SigLIPs, through the real export, against transformers' own outputs."""

import json
import shutil
import string
import subprocess
import sys
import warnings
from collections import Counter
from importlib.util import find_spec
from pkgutil import resolve_name
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import videoinfer as vi
from tests.conftest import ROOT, need
from tests.fakes.hub import fake_hub
from videoinfer.devices import open_device
from videoinfer.engines import create_engine
from videoinfer.engines.base import EngineOptions, run_from_host
from videoinfer.engines.network import Network
from videoinfer.engines.onnxruntime import cpu_session
from videoinfer.models import hub_export
from videoinfer.models.hub import model_path
from videoinfer.models.text_encoder import text_encoder

TEXTS = ["a dog", "A Red Van", "two men, walking"]
TOKENS, SIDE = 24, 32
_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2}
_LETTERS = [*string.ascii_letters, ","]


def _clip(transformers):
    tokens = [*_LETTERS, *(f"{letter}</w>" for letter in _LETTERS)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({token: i for i, token in enumerate(tokens)})
    sizes = {"size": {"shortest_edge": SIDE}, "crop_size": SIDE}
    return transformers.CLIPModel, tokenizer, transformers.CLIPImageProcessorPil(**sizes)


def _siglip2(transformers):
    """As at a fixed size: a `siglip` whose tokenizer is Gemma's, which keeps capitals."""
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *_LETTERS]
    tokenizer = transformers.GemmaTokenizer(
        {token: i for i, token in enumerate(tokens)}, add_bos_token=False, add_eos_token=True
    )
    tokenizer.padding_side, tokenizer.model_input_names = "right", ["input_ids"]
    processor = transformers.SiglipImageProcessorPil(size={"height": SIDE, "width": SIDE})
    return transformers.SiglipModel, tokenizer, processor


def _export_in_this_process(function, folder, source, while_waiting):
    """A child for each would take most of the time, in imports."""
    with warnings.catch_warnings(action="ignore"):
        return resolve_name(function)(folder, source).SerializeToString()


@pytest.fixture(scope="module", params=[_clip, _siglip2], ids=["clip", "siglip2"])
def tiny(request, tmp_path_factory):
    """A model on a hub that is down by now, and what the library makes of a picture and texts."""
    need(find_spec("transformers"), "transformers is not installed")
    import torch
    import transformers

    family, tokenizer, processor = request.param(transformers)
    ends = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos")}
    text = _TOWER | ends | {"vocab_size": len(tokenizer), "max_position_embeddings": TOKENS}
    vision = _TOWER | {"image_size": SIDE, "patch_size": 8}
    torch.manual_seed(0)
    model = family(family.config_class(text_config=text, vision_config=vision)).eval()
    picture = Image.open(ROOT / "videoinfer/models/astronaut.jpg").resize((80, 60))
    inputs = tokenizer(
        [text.lower() for text in TEXTS],
        padding="max_length",
        max_length=TOKENS,
        return_tensors="pt",
    )
    with torch.no_grad():
        model.logit_scale.fill_(1.5)
        getattr(model, "logit_bias", torch.empty(1)).fill_(-0.5)
        theirs = model(**inputs, **processor(picture, return_tensors="pt"))

    folder = tmp_path_factory.mktemp("hub")
    for part in model, tokenizer, processor:
        part.save_pretrained(folder / "checkpoint")
    with pytest.MonkeyPatch.context() as patch, fake_hub(patch, folder) as hub:
        patch.setattr(hub_export, "_in_child", _export_in_this_process)
        commit = hub.push("org/tiny", folder / "checkpoint")
        path = model_path("hf:org/tiny")
        hub.is_down = True
        yield SimpleNamespace(
            path=path, theirs=theirs, picture=np.array(picture), pinned=f"hf:org/tiny@{commit}"
        )


def answer(tiny, **settings):
    with vi.Model("hf:org/tiny", device="cpu", **settings) as model:
        return model.commit(tiny.picture).result().attributes["tiny"]


def test_both_towers_agree_with_the_library(tiny):
    texts = text_encoder("hf:org/tiny").encode(TEXTS)
    assert np.abs(texts - tiny.theirs.text_embeds.numpy()).max() < 1e-5
    assert np.abs(answer(tiny)["embedding"] - tiny.theirs.image_embeds[0].numpy()).max() < 0.01


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_prompts_get_the_librarys_scores(tiny, activation):
    [logits] = tiny.theirs.logits_per_image
    expected = (logits.sigmoid() if activation else logits.softmax(0)).tolist()
    top = answer(tiny, prompts=TEXTS, top_k=3, activation=activation)["top"]
    scores = {item["label"]: item["score"] for item in top}
    assert scores == pytest.approx(dict(zip(TEXTS, expected, strict=True)), abs=0.005)


def test_copies_of_both_towers_are_known_for_one_model(tiny, tmp_path):
    shutil.copytree(tiny.path.parent, tmp_path / "copy")
    with vi.Model(tmp_path / "copy/tiny.onnx", device="cpu", prompts=TEXTS) as model:
        found = model.commit(tiny.picture).result().attributes["tiny"]
    assert found == answer(tiny, prompts=TEXTS)


def test_a_cached_text_tower_needs_no_library_of_the_export(tiny):
    code = f"""
import sys
from videoinfer.models.text_encoder import text_encoder
text_encoder({tiny.pinned!r}).encode(["a dog"])
assert not sys.modules.keys() & {{"torch", "transformers", "huggingface_hub", "onnx"}}
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_the_image_tower_is_fused_and_right_in_fp16(tiny, torch_on_gpu, monkeypatch):
    # As for the real ones, whose weights are too many to copy for each row.
    monkeypatch.setattr("videoinfer.engines.torch.mixing._MAX_GATHERED_BYTES", -1)
    network, shape = Network.load(tiny.path), (3, SIDE, SIDE)
    images, device = network.input.noise(3), open_device(torch_on_gpu["device"])
    with device.activate():
        engine = create_engine("torch", network, EngineOptions(shape, shape, shape, 3), device)
        [found] = run_from_host(engine, images, device.stream())
    [expected] = cpu_session(network.model, 1).run(None, {network.input.name: images})
    assert engine.precision == "fp16"
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)
    calls = Counter(step.operator for step in engine._program(images.shape).steps)
    assert calls["Attention"] and not calls.keys() & {"Softmax", "Tanh", "Sigmoid", "Gelu"}


def test_siglips_tokenizer_drops_case_and_all_punctuation(tmp_path):
    need(find_spec("transformers"), "transformers is not installed")
    from tokenizers import Tokenizer, models, pre_tokenizers

    from videoinfer.models.hub_text import _siglip_tokenizer

    stored = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "a": 2, "tshirt": 3}, "<unk>"))
    stored.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    stored.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "SiglipTokenizer", "eos_token": "</s>", "pad_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer, padding = _siglip_tokenizer(tmp_path)
    assert tokenizer.encode(f"A \u201cT-shirt\u201d{string.punctuation}").ids == [2, 3, 1]
    assert padding == "</s>"
