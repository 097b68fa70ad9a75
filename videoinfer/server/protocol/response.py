"""A model's output tensors: what they are, and the response that holds them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...models.loaded import LoadedModel
from ...models.tasks.vectors import ClassifyTask, EmbedTask
from ...results import Prediction, Result, encoder
from ...sinks.jsonl import encode_result
from ...util.options import unknown
from ..errors import HttpError
from .request import WantedOutputs

# A model has no other, and keeps it across reloads.
VERSION = "1"
_DTYPES = {"FP32": np.dtype("<f4"), "INT32": np.dtype("<i4")}


class _Tensor(NamedTuple):
    """An output. `rows` gives those of one image, from its place in the request and its result."""

    datatype: str
    rows: Callable[[int, Result], Any]
    row_shape: tuple[int, ...] = ()


def _classes(result: Result) -> list[Prediction]:
    return [best for own in result.attributes.values() for best in own.get("top", [own])]


def _class_id(names: Sequence[str], label: str) -> int:
    # By identity, since two classes may have one name, as ImageNet's two cranes do.
    first = names.index(label)
    return next((place for place in range(first, len(names)) if names[place] is label), first)


def _tensors(model: LoadedModel) -> dict[str, _Tensor]:
    task, tensors = model.task, {"record": _Tensor("BYTES", lambda _, r: encode_result(r))}
    if task.finds_objects:
        tensors["boxes"] = _Tensor("FP32", lambda _, r: r.objects.xyxy, (4,))
        tensors["scores"] = _Tensor("FP32", lambda _, r: r.objects.confidence)
        tensors["class_ids"] = _Tensor("INT32", lambda _, r: r.objects.class_id)
        tensors["image_index"] = _Tensor("INT32", lambda index, r: [index] * len(r.objects))
    elif isinstance(task, ClassifyTask):
        tensors["scores"] = _Tensor("FP32", lambda _, r: [own["score"] for own in _classes(r)])
        tensors["class_ids"] = _Tensor(
            "INT32", lambda _, r: [_class_id(task.names, own["label"]) for own in _classes(r)]
        )
        tensors["image_index"] = _Tensor("INT32", lambda index, r: [index] * len(_classes(r)))
    elif isinstance(task, EmbedTask):
        tensors["embedding"] = _Tensor(
            "FP32", lambda _, r: r.attributes[model.name]["embedding"], (task.length,)
        )
    return tensors


def metadata_reply(name: str, model: LoadedModel) -> Callable[[Sequence[Result]], dict[str, Any]]:
    """A `Reply`, once `name` is bound. It needs no image."""
    return lambda _: {
        "name": name,
        "versions": [VERSION],
        "platform": f"videoinfer_{model.engine.name}",
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1]}],
        "outputs": [
            {"name": output, "datatype": tensor.datatype, "shape": [-1, *tensor.row_shape]}
            for output, tensor in _tensors(model).items()
        ],
    }


def inference_reply(
    name: str, wanted: WantedOutputs, model: LoadedModel
) -> Callable[[Sequence[Result]], tuple[bytes, int | None]]:
    """A `Reply`, once the first two are bound. It makes the body and, if binary data follows the
    JSON, the JSON's length.
    """
    tensors = _tensors(model)
    for output in wanted.named:
        if output not in tensors:
            raise HttpError(400, unknown("output", output[:200], tensors))
    chosen = wanted.named or dict.fromkeys(tensors, wanted.are_binary)
    head = {"model_name": name, "model_version": VERSION}
    if wanted.id is not None:
        head["id"] = wanted.id
    return partial(_encode, head, [(own, tensors[own], binary) for own, binary in chosen.items()])


def _encode(
    head: dict[str, Any], chosen: Sequence[tuple[str, _Tensor, bool]], results: Sequence[Result]
) -> tuple[bytes, int | None]:
    outputs, binaries = [], []
    for name, tensor, is_binary in chosen:
        rows = [tensor.rows(index, result) for index, result in enumerate(results)]
        output: dict[str, Any] = {"name": name, "datatype": tensor.datatype}
        if dtype := _DTYPES.get(tensor.datatype):
            content = b"".join(np.asarray(own, dtype).tobytes() for own in rows)
            values = np.frombuffer(content, dtype)
            output["shape"] = values.reshape(-1, *tensor.row_shape).shape
        else:
            content = b"".join(len(own).to_bytes(4, "little") + own for own in rows)
            output["shape"] = [len(rows)]
        if is_binary:
            output["parameters"] = {"binary_data_size": len(content)}
            binaries.append(content)
        else:
            output["data"] = values.tolist() if dtype else [own.decode() for own in rows]
        outputs.append(output)
    text = encoder.encode(head | {"outputs": outputs})
    return b"".join([text, *binaries]), len(text) if binaries else None
