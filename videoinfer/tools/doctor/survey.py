"""Which trials are made, on which devices, and what is known of the machine."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Callable, Iterator
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from ...engines import engine_choices
from ...media.encode.options import Codec
from ...media.samples import SAMPLES
from . import trials
from .isolation import Outcome, Trial

Kind = Literal["device", "decoder", "encoder", "engine"]

# The kinds of device on which each is tried. What is not listed works on the host.
_PLATFORMS = {
    "nvdec": ["cuda"],
    "nvenc": ["cuda"],
    "tensorrt": ["cuda"],
    "rocdecode": ["hip"],
    "migraphx": ["hip"],
    "torch": ["cpu", "cuda", "hip"],
}
_VERSION_FILES = {
    "nvidia": "/sys/module/nvidia/version",
    "amdgpu": "/sys/module/amdgpu/version",
    "rocm": "/opt/rocm/.info/version",
}
_PACKAGES = re.compile(
    "videoinfer|av|numpy|numba|opencv.*|onnx|onnxruntime.*|(amd.)?cupy.*|torch|tensorrt.*|pycuda"
)


class Check(msgspec.Struct, frozen=True):
    """`detail` is a working device's model, or why something does not work, with the fix."""

    kind: Kind
    name: str
    device: str
    codec: str | None
    works: bool
    detail: str


class Survey:
    """Iterate it for the checks, each as it is made. `run` makes a trial."""

    def __init__(self, run: Callable[..., Outcome]) -> None:
        self._run = run
        # By platform, the first working device of each model.
        self._devices: dict[str, dict[str, str]] = {"cpu": {}, "cuda": {}, "hip": {}}

    def __iter__(self) -> Iterator[Check]:
        for kind in self._devices:
            yield from self._device_checks(kind)
        for name in "software", "nvdec", "vaapi", "rocdecode":
            yield from self._checks("decoder", trials.try_decoder, name, *SAMPLES)
        for name in "software", "nvenc", "vaapi":
            yield from self._checks("encoder", trials.try_encoder, name, *get_args(Codec))
        for name in engine_choices():
            checks = list(self._checks("engine", trials.try_engine, name))
            yield from checks
            if name == "onnxruntime:OpenVINO" and checks[0].works:
                for part in "GPU", "NPU":
                    yield from self._checks(
                        "engine", trials.try_engine, f"{name},device_type={part}"
                    )

    def _device_checks(self, kind: str) -> Iterator[Check]:
        for name in ["cpu"] if kind == "cpu" else (f"{kind}:{index}" for index in count()):
            works, detail = self._run(trials.try_device, name)
            if not works and self._devices[kind] and "does not exist" in detail:
                return
            yield Check("device", name, name, None, works, detail)
            if not works:
                return
            self._devices[kind].setdefault(detail, name)

    def _checks(self, kind: Kind, trial: Trial, name: str, *codecs: str) -> Iterator[Check]:
        platforms = _PLATFORMS.get(name, ["cpu"])
        devices = [device for each in platforms for device in self._devices[each].values()]
        if not devices:
            yield Check(kind, name, platforms[0], None, False, "it needs that device; see above")
        for device in devices:
            for codec in codecs or [None]:
                outcome = self._run(trial, name, device, *filter(None, [codec]))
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
