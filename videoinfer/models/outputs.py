"""Chooses the outputs of a network that are read, and cuts away what only the others need."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal

from ..engines.network import Network
from ..errors import SettingsError
from ..util.options import unknown
from .settings import Settings

if TYPE_CHECKING:
    import onnx

# How `last_hidden_state` becomes one vector.
Pooling = Literal["first_token", "token_mean", "spatial_mean"]
# The outputs that transformers gives an image's embedding, best first.
EMBEDDINGS = "image_embeds", "pooler_output"
HIDDEN_STATE = "last_hidden_state"


def with_wanted_outputs(
    network: Network, settings: Settings, stated: Sequence[str], pooling: Pooling | None
) -> Network:
    """The network with only the outputs that are read. `stated` are those its exporter names."""
    if settings.output and settings.output not in network.outputs:
        raise SettingsError(unknown("output", settings.output, network.outputs))
    names = [settings.output] if settings.output else list(stated) or _by_task(network, settings)
    if settings.task != "embed" or names != [HIDDEN_STATE]:
        pooling = None
    if names == list(network.outputs) and not pooling:
        return network
    return network.derived(("outputs", names, pooling), partial(_keep, names, pooling))


def with_fixed_outputs(network: Network, settings: Settings) -> Network:
    """The network with outputs of a fixed shape, in place of those of a built-in NMS.

    For our own heads alone: task raw and a user's head get the outputs as they were exported.
    """
    is_ours = settings.head in (None, "yolo_nms_free", "labels_boxes_scores")
    selects = not network.operators.isdisjoint(("NonZero", "NonMaxSuppression"))
    # Before opset 14, Ultralytics' rotated NMS has neither.
    selects |= "'nms': True" in network.metadata.get("args", "")
    if not (
        is_ours and selects and (task := settings.task) in ("detect", "segment", "pose", "obb")
    ):
        return network

    def change(model: onnx.ModelProto) -> None:
        from ..engines.tails import without_tail

        without_tail(model, task)

    return network.derived(("tail", task), change)


def with_batch_first(network: Network) -> Network:
    """For a CRNN, whose first output is `[steps, batch, classes]` as PyTorch's CTC loss wants."""

    def change(model: onnx.ModelProto) -> None:
        from onnx import helper

        from ..engines.onnx_graph import keep_outputs

        name = model.graph.output[0].name
        keep_outputs(model.graph, [name])
        output, result = model.graph.output[0], f"{name}/batch first"
        model.graph.node.append(helper.make_node("Transpose", [name], [result], perm=[1, 0, 2]))
        kind = output.type.tensor_type.elem_type
        output.CopyFrom(helper.make_tensor_value_info(result, kind, [None] * 3))

    return network.derived("batch first", change)


def _by_task(network: Network, settings: Settings) -> list[str]:
    """A task that reads one vector takes the first output, unless that is plainly none."""
    names, task = list(network.outputs), settings.task
    if task not in ("embed", "classify") or len(names) == 1:
        return names
    vectors = [name for name in names if _is_vector(name, network.outputs[name])]
    if names[0] in vectors:
        return names[:1]
    known = [name for name in (EMBEDDINGS if task == "embed" else ["logits"]) if name in vectors]
    if known or (task == "embed" and len(vectors) == 1):
        return (known or vectors)[:1]
    if vectors:
        raise SettingsError(
            f"its first output, {names[0]}, is not a vector. Set output to the one that task "
            f"{task!r} should read: {', '.join(vectors)}"
        )
    return names


def _is_vector(name: str, dimensions: Sequence[int]) -> bool:
    """As far as the file tells: a free dimension may turn out to be 1."""
    return name != HIDDEN_STATE and sum(size > 1 for size in dimensions[1:]) <= 1


def _keep(names: Sequence[str], pooling: Pooling | None, model: onnx.ModelProto) -> None:
    from ..engines.onnx_graph import keep_outputs

    keep_outputs(model.graph, names)
    if pooling:
        _pool(model, pooling)


def _pool(model: onnx.ModelProto, pooling: Pooling) -> None:
    import numpy as np
    from onnx import helper, numpy_helper

    from ..engines.onnx_graph import opset_of

    graph, result, argument = model.graph, f"{HIDDEN_STATE}/pooled", f"{HIDDEN_STATE}/pooled/at"
    axes = [1] if pooling == "token_mean" else [2, 3]
    if pooling == "first_token":
        graph.initializer.append(numpy_helper.from_array(np.array(0, np.int64), argument))
        node = helper.make_node("Gather", [HIDDEN_STATE, argument], [result], axis=1)
    elif opset_of(model) >= 18:
        graph.initializer.append(numpy_helper.from_array(np.array(axes, np.int64), argument))
        node = helper.make_node("ReduceMean", [HIDDEN_STATE, argument], [result], keepdims=0)
    else:
        node = helper.make_node("ReduceMean", [HIDDEN_STATE], [result], axes=axes, keepdims=0)
    graph.node.append(node)
    kind = graph.output[0].type.tensor_type.elem_type
    graph.output[0].CopyFrom(helper.make_tensor_value_info(result, kind, [None, None]))
