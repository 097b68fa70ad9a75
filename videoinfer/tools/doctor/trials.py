"""Each trial does a little real work and checks the result. It raises if that fails."""

from __future__ import annotations

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...devices import open_device
from ...errors import DeviceError
from ...frames import HostPicture
from ...media.decode.hardware import open_decoders
from ...media.decode.reader import VideoReader
from ...media.encode import contexts
from ...media.encode.options import Codec
from ...media.samples import SAMPLE_FRAMES, sample_frame, write_sample
from ...models.converter import FrameConverter
from ...models.preprocessor import Preprocessor
from ...runtime.model import Model

_SIDE = 64
# In levels of 0-255. The samples' encoders lose about two, and neighbouring frames differ by 13.
_MAX_MEAN_ERROR = 5


def try_device(folder: Path, name: str) -> str:
    found, expected = (
        Preprocessor(_SIDE, device=each)(sample_frame(0))[0].on_host() for each in (name, "cpu")
    )
    if not np.allclose(found, expected, atol=0.002):
        raise DeviceError("its kernels give wrong values. Please report this.")
    return open_device(name).description


def try_decoder(folder: Path, name: str, device_name: str, codec: str) -> str:
    device, path = open_device(device_name), folder / f"{codec}.mkv"
    with device.activate(), ExitStack() as stack:
        if pool := open_decoders(name, device, capacity=1):
            stack.callback(pool.close)
        if not path.exists():
            write_sample(codec, path)
        reader = stack.enter_context(closing(VideoReader(path, codec_threads=1, hardware=pool)))
        renderer, errors = FrameConverter(device), list[float]()
        for _, picture in iter(reader.read, None):
            assert picture
            placed = device.adopt(picture) if isinstance(picture, HostPicture) else picture
            rgb = renderer.rgb(placed, "checks").astype(int)
            errors.append(np.abs(rgb - sample_frame(len(errors))).mean())
    if reader.decoder != name:
        raise DeviceError(f"{reader.software_reason}. Such video is decoded in software.")
    if len(errors) != SAMPLE_FRAMES or max(errors) > _MAX_MEAN_ERROR:
        raise DeviceError("it gives wrong frames. Use --decoder software, and please report this.")
    return ""


def try_encoder(folder: Path, name: contexts.Family, device_name: str, codec: Codec) -> str:
    if reason := contexts.try_encoder(name, codec, open_device(device_name)):
        raise DeviceError(reason)
    return ""


def try_engine(folder: Path, name: str, device_name: str) -> str:
    if not (path := folder / "trial.onnx").exists():
        onnx.save(_small_network(), path)

    def embedding(engine: str, device: str) -> list[float]:
        settings: dict[str, Any] = {"task": "embed", "std": (1, 1, 1), "batch_size": 1}
        with Model(path, engine=engine, device=device, **settings) as model:
            answer = model.commit(sample_frame(0)).result().attributes[path.stem]
        return list(answer["embedding"])

    try:
        found = embedding(name, device_name)
    except DeviceError as error:
        raise DeviceError(str(error).removeprefix(f"{path}: ")) from error
    if not np.allclose(found, embedding("onnxruntime", "cpu"), atol=0.02):
        raise DeviceError("it gives wrong values. Use another engine, and please report this.")
    return ""


def _small_network() -> onnx.ModelProto:
    weights = np.random.default_rng(0).normal(size=(16, 3, 3, 3)).astype(np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["images", "weights"], ["mixed"]),
            helper.make_node("Relu", ["mixed"], ["kept"]),
            helper.make_node("GlobalAveragePool", ["kept"], ["means"]),
            helper.make_node("Flatten", ["means"], ["vector"]),
        ],
        "trial",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, [1, 3, _SIDE, _SIDE])],
        [helper.make_tensor_value_info("vector", onnx.TensorProto.FLOAT, [1, 16])],
        [numpy_helper.from_array(weights, "weights")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
