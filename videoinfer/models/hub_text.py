"""Exports the text tower of a CLIP or SigLIP with its tokenizer, and checks the export.

Only the child process of hub_export.py imports this.
"""

import re
import string
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
import torch
import transformers
from tokenizers import Regex, Tokenizer, normalizers, processors

from ..devices.base import Array
from ..engines.onnxruntime import cpu_session
from ..errors import ModelError
from .exporters.base import read_json
from .hub_networks import (
    LOAD_SAFELY,
    TupleOutputs,
    exported_graph,
    first_export,
    pretrained,
    require_loadable,
)
from .probe import GREY
from .text_encoder import TEXT_KEY, TextTowerInfo

_INPUT, _OUTPUT = "input_ids", "text_embeds"
_EXAMPLES = "a dog", "a person in a red jacket, walking", "two white vans"
# Relative to the vectors' norm.
_MAX_ERROR = 0.001


def exported_text(folder: Path, source: str) -> onnx.ModelProto:
    """From token ids to vectors, with a free batch axis and a `TextTowerInfo` in its metadata."""
    model, lacking = pretrained(transformers.AutoModel, folder)
    if lacking:
        raise ModelError(f"its checkpoint lacks {len(lacking)} weights, such as {lacking[0]}")
    grey_vector = _grey_vector(model)
    del model.vision_model
    network = TupleOutputs(model, "get_text_features", ["pooler_output"]).eval()
    require_loadable(network)
    is_siglip = model.config.model_type == "siglip"
    tokenizer, padding = (_siglip_tokenizer if is_siglip else _clip_tokenizer)(folder)
    length = model.config.text_config.max_position_embeddings
    # For the examples alone. `TextEncoder` refuses a text that is too long.
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(
        pad_id=tokenizer.token_to_id(padding), pad_token=padding, length=length
    )
    ids = torch.tensor([tokenizer.encode(text).ids for text in _EXAMPLES])
    with torch.no_grad():
        [theirs] = network(ids)
        if is_siglip:
            _keep_last_token(model.text_model.encoder.layers[-1])
        # Tracing is many times as quick, but PyTorch has deprecated it.
        proto = first_export(
            partial(_checked_export, network, ids, theirs.numpy(), is_traced=is_traced)
            for is_traced in (True, False)
        )
    info = TextTowerInfo(
        tokenizer=msgspec.Raw(tokenizer.to_str()),
        logit_scale=model.logit_scale.exp().item(),
        logit_bias=model.logit_bias.item() if hasattr(model, "logit_bias") else 0,
        grey_vector=grey_vector,
    )
    metadata = {TEXT_KEY: msgspec.json.encode(info).decode(), "source": source}
    onnx.helper.set_model_props(proto, metadata)
    return proto


def _checked_export(
    network: torch.nn.Module, ids: torch.Tensor, expected: Array, *, is_traced: bool
) -> onnx.ModelProto:
    """Export, and compare at another batch size and with a text that the export did not see."""
    proto = exported_graph(network, ids[:-1], _INPUT, [_OUTPUT], {0: "batch"}, is_traced=is_traced)
    [ours] = cpu_session(proto, threads=0).run(None, {_INPUT: ids.numpy()})
    if not np.linalg.norm(ours - expected) <= _MAX_ERROR * np.linalg.norm(expected):
        raise ModelError("the export of its text tower differs from the library's")
    return proto


def _grey_vector(model: Any) -> list[float]:
    config = model.config.vision_config
    grey = torch.full((1, config.num_channels, config.image_size, config.image_size), GREY)
    with torch.no_grad():
        return list(model.get_image_features(grey).pooler_output[0].tolist())


def _keep_last_token(layer: Any) -> None:
    """SigLIP reads no other token of its last layer, which saves 6% of the tower's arithmetic."""
    for part in layer.self_attn.out_proj, layer.mlp:
        part.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])


def _clip_tokenizer(folder: Path) -> tuple[Tokenizer, str]:
    """The tokenizer and its pad token. The tower is read at the first end token, not past it."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, **LOAD_SAFELY)
    return tokenizer.backend_tokenizer, tokenizer.eos_token


def _siglip_tokenizer(folder: Path) -> tuple[Tokenizer, str]:
    """The tokenizer and its pad token. The tower is read at the last position of the padding.

    The repositories' files leave out steps of the training: SigLIP 2's the lower case, and
    SigLIP's three marks of punctuation. The library's own for SigLIP needs sentencepiece.
    """
    for name in "tokenizer.json", "tokenizer_config.json":
        if not (folder / name).is_file():
            raise ModelError(f"it has no {name}, which words need")
    config = read_json(folder / "tokenizer_config.json")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    steps: list[Any] = [normalizers.Lowercase()]
    if config.get("tokenizer_class") == "SiglipTokenizer":
        # With the curly quotes that phones and word processors make of straight ones.
        marks = rf"[{re.escape(string.punctuation)}\p{{Pi}}\p{{Pf}}]"
        steps.append(normalizers.Replace(Regex(marks), ""))
    tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])
    end, padding = (
        token["content"] if isinstance(token, dict) else token
        for token in (config["eos_token"], config["pad_token"])
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=["$A", end], special_tokens=[(end, tokenizer.token_to_id(end))]
    )
    return tokenizer, padding
