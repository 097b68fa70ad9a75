"""Finds out which devices, decoders, encoders and engines work here, by trying each.

Each `try_` function does a little real work and checks the result. It raises if that fails.
"""

import faulthandler
import os
import platform
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from importlib import metadata
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from subprocess import Popen
from typing import Any, Literal, get_args

import msgspec
import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..devices import open_device
from ..engines import registered_engines
from ..engines.base import Engine
from ..errors import DeviceError, VideoInferError, describe_error
from ..frames import HostPicture
from ..media.decode.hardware import open_decoders
from ..media.decode.session import DecodeOptions
from ..media.decode.video_reader import VideoReader
from ..media.encode import backends
from ..media.encode.backends import Codec
from ..media.samples import SAMPLE_FRAMES, SAMPLES, sample_frame, write_sample
from ..models.converter import FrameConverter
from ..models.preprocessor import Preprocessor
from ..runtime.model import Model
from ..util.process import start_helper
from ..util.threads import start_thread

CheckKind = Literal["device", "decoder", "encoder", "engine"]
CheckFunction = Callable[..., str]
# Whether it works, and what there is to say.
CheckOutcome = tuple[bool, str]

# Each with the kind of device that it is tried on.
_DECODERS = {"software": "cpu", "nvdec": "cuda", "vaapi": "cpu", "rocdecode": "hip"}
_ENCODERS = {"software": "cpu", "nvenc": "cuda", "vaapi": "cpu"}
_VERSION_FILES = {
    "nvidia": "/sys/module/nvidia/version",
    "amdgpu": "/sys/module/amdgpu/version",
    "rocm": "/opt/rocm/.info/version",
}
_PACKAGES = re.compile(
    "videoinfer|av|numpy|numba|opencv.*|onnx|onnxruntime.*|(amd.)?cupy.*|torch|tensorrt.*|pycuda"
)
_SIDE = 64
# In levels of 0-255. The samples' encoders lose about two, and neighbouring frames differ by 13.
_MAX_MEAN_ERROR = 5


class Check(msgspec.Struct, frozen=True):
    """One line of the report. `detail` is a working device's model, or a fault and its fix."""

    kind: CheckKind
    name: str
    device: str
    codec: str | None
    works: bool
    detail: str


class Diagnostics:
    """Yields every check on every working device, each as it is made. `run` makes one."""

    def __init__(self, run: Callable[..., CheckOutcome]) -> None:
        self._run = run
        # By platform, the first working device of each model.
        self._devices: dict[str, dict[str, str]] = {"cpu": {}, "cuda": {}, "hip": {}}

    def __iter__(self) -> Iterator[Check]:
        for kind in self._devices:
            yield from self._device_checks(kind)
        for name, on in _DECODERS.items():
            yield from self._checks("decoder", name, [on], *SAMPLES)
        for name, on in _ENCODERS.items():
            yield from self._checks("encoder", name, [on], *get_args(Codec))
        for engine in registered_engines():
            for name in engine.choices():
                yield from self._engine_checks(engine, name)

    def _engine_checks(self, engine: type[Engine], name: str) -> Iterator[Check]:
        platforms = ["cpu"] if engine.on_host else engine.platforms
        checks = list(self._checks("engine", name, platforms))
        yield from checks
        if checks[0].works:
            for variant in engine.variants(name):
                yield from self._checks("engine", variant, platforms)

    def _device_checks(self, kind: str) -> Iterator[Check]:
        for name in ["cpu"] if kind == "cpu" else (f"{kind}:{index}" for index in count()):
            works, detail = self._run(try_device, name)
            if not works and name != f"{kind}:0" and "does not exist" in detail:
                return
            yield Check("device", name, name, None, works, detail)
            if works:
                self._devices[kind].setdefault(detail, name)
            elif "is too old" not in detail:
                return

    def _checks(
        self, kind: CheckKind, name: str, platforms: Sequence[str], *codecs: str
    ) -> Iterator[Check]:
        check = {"decoder": try_decoder, "encoder": try_encoder, "engine": try_engine}[kind]
        devices = [device for each in platforms for device in self._devices[each].values()]
        if not devices:
            yield Check(kind, name, platforms[0], None, False, "it needs that device; see above")
        for device in devices:
            for codec in codecs or [None]:
                outcome = self._run(check, name, device, *filter(None, [codec]))
                yield Check(kind, name, device, codec, *outcome)


def system() -> dict[str, Any]:
    # The first on the path is the one that is imported.
    found = reversed(list(metadata.distributions()))
    installed = {(each.name or "").lower(): each.version for each in found}
    drivers = {name: Path(file) for name, file in _VERSION_FILES.items() if os.path.isfile(file)}
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "drivers": {name: path.read_text().strip() for name, path in drivers.items()},
        "packages": {
            name: installed[name] for name in sorted(filter(_PACKAGES.fullmatch, installed))
        },
    }


def outcome_of(check: CheckFunction, *arguments: Any) -> CheckOutcome:
    try:
        return True, check(*arguments)
    except (VideoInferError, MemoryError) as error:
        return False, describe_error(error)
    except Exception as error:  # Whatever a vendor's library raises belongs in the report.
        return False, f"{type(error).__name__}: {error}"


class CheckProcess:
    """Runs checks in another process, since a broken driver may crash, hang or print.

    Each is given `folder`, which is also its cache, so that every engine is really built.
    """

    def __init__(self, folder: Path, timeout_seconds: float = 180) -> None:
        self._folder, self._timeout_seconds = folder, timeout_seconds
        self._helper: tuple[Popen[bytes], Connection] | None = None

    def __call__(self, check: CheckFunction, *arguments: str) -> CheckOutcome:
        _, connection = self._helper = self._helper or start_helper(_serve)
        try:
            connection.send((self._folder, self._timeout_seconds, check, arguments))
            outcome: CheckOutcome = connection.recv()
        except (EOFError, OSError):
            self.close()
            return False, f"it crashed, or took over {self._timeout_seconds:g} s. Check its driver."
        return outcome

    def close(self) -> None:
        if self._helper:
            (process, connection), self._helper = self._helper, None
            process.kill()
            process.wait()
            connection.close()


def _serve(connection: Connection) -> None:
    # Standard output is for the report alone.
    os.dup2(2, 1)
    faulthandler.enable()
    requests = SimpleQueue[tuple[Path, float, CheckFunction, tuple[str, ...]]]()
    request = connection.recv()

    def receive(folder: Path) -> None:
        """A parent that is killed cannot stop this process, which would keep the GPU."""
        try:
            while True:
                requests.put(connection.recv())
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(1)

    start_thread("doctor", receive, request[0])
    os.environ["VIDEOINFER_CACHE"] = str(request[0])
    while True:
        folder, timeout_seconds, check, arguments = request
        faulthandler.dump_traceback_later(timeout_seconds, exit=True)
        outcome = outcome_of(check, folder, *arguments)
        faulthandler.cancel_dump_traceback_later()
        connection.send(outcome)
        request = requests.get()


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
        reader = stack.enter_context(closing(VideoReader(path, DecodeOptions(hardware=pool))))
        converter, errors = FrameConverter(device), list[float]()
        for _, picture in iter(reader.read, None):
            assert picture
            placed = device.adopt(picture) if isinstance(picture, HostPicture) else picture
            rgb = converter.rgb(placed, "checks").astype(int)
            errors.append(np.abs(rgb - sample_frame(len(errors))).mean())
    if reader.decoder != name:
        raise DeviceError(f"{reader.software_reason}. Such video is decoded in software.")
    if len(errors) != SAMPLE_FRAMES or max(errors) > _MAX_MEAN_ERROR:
        raise DeviceError("it gives wrong frames. Use --decoder software, and please report this.")
    return ""


def try_encoder(folder: Path, name: backends.Family, device_name: str, codec: Codec) -> str:
    if reason := backends.try_encoder(name, codec, open_device(device_name)):
        raise DeviceError(reason)
    return ""


def try_engine(folder: Path, name: str, device_name: str) -> str:
    if not (path := folder / "check.onnx").exists():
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
        "check",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, [1, 3, _SIDE, _SIDE])],
        [helper.make_tensor_value_info("vector", onnx.TensorProto.FLOAT, [1, 16])],
        [numpy_helper.from_array(weights, "weights")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
