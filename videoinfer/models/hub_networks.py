"""Loads a model with transformers or timm, exports it, and compares the two.

Only the child process of hub_export.py imports this.
"""

import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
import torch
from PIL import Image

from ..devices.base import Array
from ..engines.network import InputSpec
from ..engines.onnxruntime import cpu_session
from ..errors import ModelError
from ..frames import rgb_picture
from .exporters import EXPORT_KEY, Exported, read_processor, timm_config, transformers_config
from .exporters.base import read_json
from .exporters.image_processor import read_preprocessing
from .input_sizes import InputSizes
from .outputs import EMBEDDINGS, HIDDEN_STATE
from .preprocess import PreprocessKernel, frame_roi
from .settings import HeightWidth, Settings, stored_settings

_INPUT, _OPSET = "pixel_values", 18
_FREE_INPUT = InputSpec.of(_INPUT, np.dtype(np.float32), [0, 0, 0, 0])
_MAX_WEIGHT_BYTES = 2**31 - 2**24
# Weights that inference never uses, and that checkpoints may therefore lack.
_UNUSED_WEIGHTS = "num_batches_tracked", "mask_token"
# Relative to an output's norm.
_MAX_OUTPUT_ERROR = 0.01
# The libraries round to whole levels between their steps, and we do not.
_MAX_MEAN_LEVELS = 1.0
LOAD_SAFELY = {"trust_remote_code": False, "local_files_only": True}


@dataclass(frozen=True)
class _LibraryModel:
    """A model as its library runs it.

    Attributes:
        network: From pixels to a tuple of the `outputs`.
        description: What its configs state, which goes into the export's metadata.
        preprocess: The library's own, where it can be run on a whole picture.
    """

    network: torch.nn.Module
    outputs: Sequence[str]
    description: Exported
    preprocess: Callable[[Image.Image], Any] | None


class TupleOutputs(torch.nn.Module):
    """Gives some of a model's named outputs as a tuple."""

    def __init__(self, model: torch.nn.Module, method: str, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.method, self.names = model, method, names

    def forward(self, batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found = getattr(self.model, self.method)(batch)
        if isinstance(found, torch.Tensor):
            return (found,)
        return tuple(found[name] for name in self.names)


def exported(folder: Path, source: str) -> onnx.ModelProto:
    """The ONNX export of the model in `folder`, with a free batch axis and its settings inside."""
    config = read_json(folder / "config.json")
    with torch.no_grad():
        model = (_timm if timm_config.is_timms(config) else _transformers)(folder, config)
        require_loadable(model.network)
        settings = _settings(model.description)
        unknown = _checked_preprocessing(model, settings)
        proto = _onnx(model, settings)
    description = msgspec.structs.replace(
        model.description, unknown=unknown, source=source, outputs=()
    )
    onnx.helper.set_model_props(proto, {EXPORT_KEY: msgspec.json.encode(description).decode()})
    return proto


def require_loadable(network: torch.nn.Module) -> None:
    if sum(weight.nbytes for weight in network.parameters()) > _MAX_WEIGHT_BYTES:
        raise ModelError("its weights are over 2 GiB, which is the most that can be loaded")


def pretrained(family: Any, folder: Path) -> tuple[Any, list[str]]:
    """A model of transformers, and the weights that it needs and its checkpoint lacks."""
    network, loading = family.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        weights_only=True,
        output_loading_info=True,
        **LOAD_SAFELY,
    )
    return network, [key for key in loading["missing_keys"] if not key.endswith(_UNUSED_WEIGHTS)]


def _timm(folder: Path, config: dict[str, Any]) -> _LibraryModel:
    import timm
    import timm.data

    if config.get("model_type") == "timm_wrapper":
        # Saved by transformers, under names that timm may not know.
        options = {"num_classes": 0} if config.get("architectures") == ["TimmWrapperModel"] else {}
        network = timm.create_model(f"local-dir:{folder}", **options).eval()
        weights = timm.models.load_state_dict(str(folder / "model.safetensors"))
        network.load_state_dict({k.removeprefix("timm_model."): v for k, v in weights.items()})
    else:
        network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    classes = getattr(network, "num_classes", 0)
    if not config.get("label_names") and (subset := timm.data.infer_imagenet_subset(network)):
        describe = timm.data.ImageNetInfo(subset).index_to_description
        config |= {"label_names": [describe(index, detailed=False) for index in range(classes)]}
    name = "logits" if classes else "pooler_output"
    description = timm_config.read(config | {"num_classes": classes}, _FREE_INPUT, {name: [0, 0]})
    assert description
    return _LibraryModel(TupleOutputs(network, "__call__", [name]), [name], description, transform)


def _transformers(folder: Path, config: dict[str, Any]) -> _LibraryModel:
    import transformers

    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"transformers {transformers.__version__} has no model {config['model_type']!r}, and "
            "a repository's own code is never run. Upgrade transformers, or export it yourself."
        )
    architecture, *_ = config.get("architectures") or ["Model"]
    task, names = transformers_config.task_of(architecture) or ("embed", ())
    family: Any = getattr(transformers, architecture, None)
    if task == "embed" and not (family and architecture.endswith(("Model", "WithProjection"))):
        family = transformers.AutoModel
    elif transformers.PreTrainedModel not in getattr(family, "__mro__", ()):
        raise ModelError(
            f"transformers has no {architecture}, and a repository's code is never run"
        )
    network, missing = pretrained(family, folder)
    lacks_pooler = task == "embed" and any(key.startswith("pooler.") for key in missing)
    if lacking := [key for key in missing if not (lacks_pooler and key.startswith("pooler."))]:
        raise ModelError(f"its checkpoint lacks {len(lacking)} weights, such as {lacking[0]}")

    if config["model_type"] == "depth_anything":
        # Its head passes the input's sides through int, which would fix them in the export.
        vars(sys.modules[type(network).__module__])["int"] = torch.sym_int

    try:
        processor = transformers.AutoImageProcessor.from_pretrained(folder, **LOAD_SAFELY)
        # This has the defaults that the file leaves out.
        steps = msgspec.json.decode(processor.to_json_string())
    except ImportError:
        # Some need torchvision, and none is needed but for the check.
        processor, steps = None, read_processor(folder)
    # A model with a tower for text too is exported for its images.
    method = "get_image_features" if hasattr(network, "get_text_features") else "__call__"
    if transformers_config.has_text_tower(config):
        # It would count against the limit on weights.
        del network.text_model
    values, _ = read_preprocessing(steps, config["model_type"])
    size = _sizes(stored_settings(values, "preprocessor_config.json"), config).default
    channels = getattr(network.config, "num_channels", 3)
    found = getattr(network.eval(), method)(torch.zeros(1, channels, *size))
    if task == "embed":
        ranked = [HIDDEN_STATE] if lacks_pooler else [*EMBEDDINGS, HIDDEN_STATE]
        names = tuple(name for name in ranked if found.get(name) is not None)[:1]
    shapes = {name: list(found[name].shape) for name in names}
    description = transformers_config.read(network.config.to_dict(), steps, shapes)
    if not description:
        raise ModelError(f"its outputs, {shapes}, are not those of task {task!r}")

    def preprocess(picture: Image.Image) -> Any:
        return processor(picture, return_tensors="pt")[_INPUT][0]

    checks = processor is not None and task != "pose" and channels == 3
    return _LibraryModel(
        TupleOutputs(network, method, names), names, description, preprocess if checks else None
    )


def _settings(description: Exported) -> Settings:
    """Without the head, which has no bearing on the export's size."""
    return stored_settings(description.settings | {"task": "raw", "head": None}, description.origin)


def _sizes(settings: Settings, config: dict[str, Any] | None = None) -> InputSizes:
    fallback = stored_settings({"size": (config or {}).get("image_size")}, "config.json")
    sized = settings if settings.short_side else settings.over(fallback)
    return InputSizes.of(_FREE_INPUT, Settings(task="raw").over(sized))


def _photograph() -> Image.Image:
    """Wider than high, so that a stretch differs from a crop."""
    content = resources.files(__package__).joinpath("astronaut.jpg").read_bytes()
    return Image.open(io.BytesIO(content)).convert("RGB").resize((800, 600))


def _our_input(picture: Image.Image, size: HeightWidth, settings: Settings) -> Array:
    host, sizes = rgb_picture(np.array(picture)), _sizes(settings)
    image = np.empty(sizes.tensor_shape(size), np.float32)
    [row] = frame_roi(host.format, size, settings)
    PreprocessKernel(settings, sizes.layout).fill(host, row, image)
    return image


def _checked_preprocessing(model: _LibraryModel, settings: Settings) -> dict[str, str]:
    """Compare our preprocessing with the library's. Gives the settings that the user must give."""
    unknown = dict(model.description.unknown)
    if not model.preprocess or unknown.keys() - {"resize"} or settings.channels == "grey":
        return unknown
    picture = _photograph()
    ours = _our_input(picture, _sizes(settings).fitting(*picture.size), settings)
    theirs = np.asarray(model.preprocess(picture))
    level = (settings.scale or 1 / 255) / np.reshape(settings.std or (1, 1, 1), (3, 1, 1))
    if ours.shape == theirs.shape and np.abs((ours - theirs) / level).mean() < _MAX_MEAN_LEVELS:
        return {}
    return {"resize": "its library prepares a picture in a way that is not built in"} | unknown


def _onnx(model: _LibraryModel, settings: Settings) -> onnx.ModelProto:
    def export(sizes: InputSizes, *, is_traced: bool) -> onnx.ModelProto:
        proto = _export(model, settings, sizes, is_traced=is_traced)
        _require_agreement(proto, model, settings, sizes)
        return proto

    attempts = _attempts(_sizes(settings))
    return first_export(partial(export, sizes, is_traced=traced) for sizes, traced in attempts)


def first_export(attempts: Iterable[Callable[[], onnx.ModelProto]]) -> onnx.ModelProto:
    """The export of the first attempt that does not raise."""
    problems = []
    for attempt in attempts:
        try:
            return attempt()
        except Exception as error:  # The exporters raise every kind.
            cause = error.__cause__ or error
            problems.append(f"{type(cause).__name__}: {str(cause).strip():.300}")
    raise ModelError(f"PyTorch cannot export it rightly. {problems[0]}")


def _attempts(sizes: InputSizes) -> Iterator[tuple[InputSizes, bool]]:
    """PyTorch's two exporters fail on different models. The last resort is one square size."""
    for is_traced in False, True:
        yield sizes, is_traced
    if sizes.short_side:
        yield from _attempts(InputSizes(sizes.fitting(1, 1), layout=sizes.layout))


def _batch(settings: Settings, size: HeightWidth, rows: int) -> torch.Tensor:
    pictures = (_photograph().rotate(40 * row) for row in range(rows))
    return torch.from_numpy(np.stack([_our_input(picture, size, settings) for picture in pictures]))


def _export(
    model: _LibraryModel, settings: Settings, sizes: InputSizes, *, is_traced: bool
) -> onnx.ModelProto:
    # A batch of one would be taken for a constant.
    images = _batch(settings, sizes.default, 2)
    axes = {0: "batch"} | ({2: "height", 3: "width"} if sizes.short_side else {})
    network = model.network.eval()
    return exported_graph(network, images, _INPUT, model.outputs, axes, is_traced=is_traced)


def exported_graph(
    network: torch.nn.Module,
    batch: torch.Tensor,
    input_name: str,
    outputs: Sequence[str],
    axes: dict[int, str],
    *,
    is_traced: bool = False,
) -> onnx.ModelProto:
    """`axes` are the input's free ones. `is_traced` chooses PyTorch's older exporter."""
    example = (batch,)
    names: dict[str, Any] = {"input_names": [input_name], "output_names": list(outputs)}
    if is_traced:
        free = {input_name: axes} | {name: {0: "batch"} for name in outputs}
        file: Any = io.BytesIO()
        torch.onnx.export(
            network, example, file, dynamo=False, dynamic_axes=free, opset_version=_OPSET, **names
        )
        return onnx.load_model_from_string(file.getvalue())
    program = torch.onnx.export(
        network, example, dynamic_shapes=[axes], opset_version=_OPSET, verbose=False, **names
    )
    assert program
    proto: onnx.ModelProto = program.model_proto
    # They hold stack traces, with this machine's paths.
    for part in (proto.graph, *proto.graph.node):
        del part.metadata_props[:]
    return proto


def _require_agreement(
    proto: onnx.ModelProto, model: _LibraryModel, settings: Settings, sizes: InputSizes
) -> None:
    """Compare with the library at other batch sizes and shapes, which the export may have fixed."""
    session = cpu_session(proto, threads=0)
    for rows, size in (3, sizes.fitting(1, 1)), (1, sizes.fitting(3, 4)):
        images = _batch(settings, size, rows)
        found = session.run(None, {_INPUT: images.numpy()})
        for name, ours, tensor in zip(model.outputs, found, model.network(images), strict=True):
            theirs = tensor.numpy()
            if "pred_boxes" in model.outputs:
                # Queries with nearly the same score may change places.
                ours, theirs = np.sort(ours, axis=1), np.sort(theirs, axis=1)
            limit = _MAX_OUTPUT_ERROR * np.linalg.norm(theirs)
            if ours.shape != theirs.shape or not np.linalg.norm(ours - theirs) <= limit:
                raise ModelError(f"the export's {name} differs from the library's")
