"""A tiny image-text model that knows colours, in the files that a real one has. It needs no torch.

A picture's vector says how much of it is red, green, blue or grey, and a text's which of those
words it has. Other words have a direction of their own. As in SigLIP, pictures and texts lie far
apart: a match has a cosine of about 0.15 and a logit of 4, and the rest about 0 and -13.
"""

import json

import numpy as np
import onnx
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.clips import COLOURS
from tests.support.networks import Builder, save
from videoinfer.models.settings import text_tower_beside
from videoinfer.models.text_encoder import TEXT_KEY

PAINTS = {
    "red": COLOURS["rectangle"],
    "green": COLOURS["patch"],
    "blue": (40, 60, 220),
    "grey": (128, 128, 128),
}
LENGTH, MAX_TOKENS, LOGIT_SCALE, LOGIT_BIAS = 8, 16, 117.0, -13.0
_SYNONYMS = {"rectangle": "red", "patch": "green"}
_EMPTY_WORDS = "a an the of in on is this photo picture image thing object something".split()
# After those of the paints, the directions of unknown words, of all pictures and of all texts.
_UNKNOWN, _PICTURES, _TEXTS = 4, 5, 6
_MATCH = 0.15**0.5


def image_tower():
    op = Builder()
    # Each pixel goes to the nearest paint.
    paints = np.array(list(PAINTS.values())) / 255
    weights, bias = 80 * paints[:, :, None, None], -40 * np.square(paints).sum(axis=1)
    nearest = op("Softmax", op("Conv", "images", op.constant(weights), op.constant(bias)), axis=1)
    shares = op("Flatten", op("GlobalAveragePool", nearest))
    # The clips' background counts for little, so that a padded crop still matches.
    spread = op("MatMul", shares, op.constant(np.eye(4, LENGTH) * [[1], [1], [1], [0.2]]))
    vector = _at_a_distance(op, spread, _PICTURES)
    return op.model(["batch", 3, 16, 16], [vector], {"task": "embed"})


def text_tower(logit_bias=LOGIT_BIAS, is_another=False):
    """Another model's has the same length, and knows its image tower by another vector."""
    vocabulary = ["</s>", "<unk>", *PAINTS, *_SYNONYMS, *_EMPTY_WORDS]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(vocabulary)}, "<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Punctuation("removed")]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 0)]
    )
    tokenizer.enable_padding(pad_token="</s>", length=MAX_TOKENS)
    table = np.zeros((len(vocabulary), LENGTH))
    # Faint, so that they count only where a text names no colour.
    table[:, _UNKNOWN] = 0.005
    for word, paint in ({paint: paint for paint in PAINTS} | _SYNONYMS).items():
        table[vocabulary.index(word), list(PAINTS).index(paint)] = 1

    op = Builder()
    words = op("ReduceSum", op("Gather", op.constant(table), "images"), op.integers(1), keepdims=0)
    info = {"tokenizer": json.loads(tokenizer.to_str()), "logit_scale": LOGIT_SCALE}
    # What the image tower makes of grey.
    grey = [0, 0, 0, _MATCH, 0, (1 - _MATCH**2) ** 0.5, 0, 0]
    info["grey_vector"] = grey[::-1] if is_another else grey
    metadata = {TEXT_KEY: json.dumps(info | {"logit_bias": logit_bias})}
    model = op.model(["batch", MAX_TOKENS], [_at_a_distance(op, words, _TEXTS)], metadata)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    return model


def write_model(folder, name="words"):
    """Gives the image tower's path, which is the model. Its text tower is beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    path = save(image_tower(), folder / f"{name}.onnx")
    save(text_tower(), text_tower_beside(path))
    return path


def _at_a_distance(op, meaning, direction):
    unit = op("Div", meaning, op("ReduceL2", meaning, axes=[1]))
    offset = np.eye(LENGTH)[direction] * (1 - _MATCH**2) ** 0.5
    return op("Add", op("Mul", unit, op.constant(_MATCH)), op.constant(offset))
