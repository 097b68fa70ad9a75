"""From a provider's name and options to one that is present, or to the way to install it."""

from __future__ import annotations

import functools
import logging
import os
from dataclasses import dataclass, field
from typing import Any

import onnxruntime

from ...errors import DeviceError, SettingsError
from ...util.options import unknown
from ..choice import OPENVINO_MODES, EngineChoice
from .plugins import SUFFIX, absent_device, installed_plugins, plugin_devices

log = logging.getLogger(__name__)

# These builds are ONNX Runtime itself under another name, so only one can be installed.
_REPLACE = "pip uninstall -y onnxruntime && pip install"
_NVIDIA = f'Run: {_REPLACE} "onnxruntime-gpu[cuda,cudnn]"'
_OPENVINO_BUILD = f"On another x86 CPU: {_REPLACE} onnxruntime-openvino"
_INSTALL = {
    "OpenVINO": (
        "On Intel hardware, run: pip install onnxruntime-ep-openvino (the [openvino] extra). "
        + _OPENVINO_BUILD
    ),
    "VitisAI": (
        "It is not on PyPI. Install AMD's Ryzen AI Software (ryzenai.docs.amd.com), then install "
        "videoinfer in its Python environment, keeping that environment's onnxruntime."
    ),
    "CUDA": _NVIDIA,
    "Tensorrt": _NVIDIA,
    "MIGraphX": f"With ROCm installed, run: {_REPLACE} onnxruntime-migraphx",
    "Dml": f"On Windows, run: {_REPLACE} onnxruntime-directml",
}
COMMON_PROVIDERS = ("OpenVINO", "VitisAI", "CUDA")
# Most providers refuse an option that they do not know. These two pass over it.
_OPENVINO_PLUGIN_OPTIONS = ("device_type", "load_config")
_VITIS_FILES = ("config_file", "xclbin")
_VITIS_OPTIONS = (
    *_VITIS_FILES,
    *"cache_dir cache_key cacheDir cacheKey encryptionKey log_level opt_level target".split(),
)


@dataclass(frozen=True)
class Provider:
    """`name` is in ONNX Runtime's spelling, less its suffix. Only a plugin has `devices`."""

    name: str
    options: dict[str, str]
    devices: list[Any] = field(default_factory=list)


@functools.cache
def _built_in() -> list[str]:
    """Asked once, before any plugin is registered, since the list then has those too."""
    return [name.removesuffix(SUFFIX) for name in onnxruntime.get_available_providers()]


def present_providers() -> list[str]:
    """Azure's is in every build, and only calls remote endpoints."""
    names = dict.fromkeys([*_built_in(), *installed_plugins()])
    return [name for name in names if name not in ("CPU", "Azure")]


def find_provider(choice: EngineChoice) -> Provider:
    present, options = present_providers(), dict(choice.options)
    every = [name.removesuffix(SUFFIX) for name in onnxruntime.get_all_providers()]
    known = {name.lower(): name for name in (*_INSTALL, *every, *present) if name != "Azure"}
    if (name := known.get(choice.provider.lower())) is None:
        raise SettingsError(unknown("provider", choice.provider, known.values()))
    install = _INSTALL.get(name, "Install a build of ONNX Runtime, or a plugin, that has it.")
    if name not in present:
        raise DeviceError(f"ONNX Runtime has no {name} provider here. {install}")
    if name == "VitisAI":
        _check_vitis_options(options)
    if name in _built_in():
        if name == "OpenVINO" and "device_type" in options:
            options["device_type"] = _among_openvino_devices(options["device_type"])
        return Provider(name, options)

    if name == "OpenVINO":
        for key in options.keys() - _OPENVINO_PLUGIN_OPTIONS:
            raise SettingsError(
                f"OpenVINO's plugin: {unknown('option', key, _OPENVINO_PLUGIN_OPTIONS)} "
                "(precision, threads and caching go in load_config)"
            )
        # As in the built-in provider. OpenVINO's own default is bf16 on CPUs that have it.
        if options.setdefault("device_type", "CPU").upper() == "CPU":
            options.setdefault("load_config", '{"CPU": {"INFERENCE_PRECISION_HINT": "f32"}}')
    devices = plugin_devices(name, options.pop("device_type", None))
    if not devices:
        advice = "Check that the device's driver is installed."
        if name == "OpenVINO":
            advice = f"It is for Intel hardware with its driver. {_OPENVINO_BUILD}"
        raise DeviceError(f"the {name} plugin finds no hardware that it supports. {advice}")
    return Provider(name, options, devices)


def _openvino_devices() -> list[str]:
    """Those of the built-in provider. Empty if it cannot tell."""
    ask = getattr(onnxruntime.capi._pybind_state, "get_available_openvino_device_ids", list)
    return list(ask())


def _among_openvino_devices(device_type: str) -> str:
    """Asked beforehand, since a session only prints that a device is absent."""
    if not (present := _openvino_devices()):
        return device_type
    if device_type in OPENVINO_MODES:
        # As for the plugin, a mode alone stands for all devices. The first is the preferred one.
        return f"{device_type}:{','.join(sorted(present, key=lambda name: name == 'CPU'))}"
    # GPU and GPU.0 are one device, which is listed under either name.
    names = {*present, *(name.partition(".")[0] for name in present)}
    if "GPU" in names:
        names.add("GPU.0")
    if not names.issuperset(device_type.rpartition(":")[2].split(",")):
        raise absent_device("OpenVINO", device_type, present)
    return device_type


def _check_vitis_options(options: dict[str, str]) -> None:
    for key, value in options.items():
        if key in _VITIS_FILES and not os.path.isfile(value):
            raise SettingsError(f"VitisAI's {key} is {value}, but there is no such file")
        if key not in _VITIS_OPTIONS:
            # No error, since each release of Ryzen AI brings new ones.
            log.warning("VitisAI may ignore an %s", unknown("option", key, _VITIS_OPTIONS))
