"""Finds the provider that was asked for, built in or as a plugin, and checks its options."""

import functools
import logging
import os
import pkgutil
import threading
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import onnxruntime

from ...errors import DeviceError, SettingsError
from ...util.options import unknown
from .. import OPENVINO_MODES, EngineChoice

log = logging.getLogger(__name__)

SUFFIX = "ExecutionProvider"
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
}
# Most providers refuse an option that they do not know. These two ignore it.
_OPENVINO_PLUGIN_OPTIONS = ("device_type", "load_config")
_VITIS_FILES = ("config_file", "xclbin")
_VITIS_OPTIONS = (
    *_VITIS_FILES,
    *"cache_dir cache_key cacheDir cacheKey encryptionKey log_level opt_level target".split(),
)
_PACKAGE_PREFIXES = ("onnxruntime_ep_", "onnxruntime_qnn")
_registering = threading.Lock()
_registered: set[str] = set()


@dataclass(frozen=True)
class Provider:
    """A provider that is present, by ONNX Runtime's name less its suffix.

    Only a plugin, which is a package beside ONNX Runtime, has `devices`.
    """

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
    devices = _plugin_devices(name, options.pop("device_type", None))
    if not devices:
        advice = "Check that the device's driver is installed."
        if name == "OpenVINO":
            advice = f"It is for Intel hardware with its driver. {_OPENVINO_BUILD}"
        raise DeviceError(f"the {name} plugin finds no hardware that it supports. {advice}")
    return Provider(name, options, devices)


def _among_openvino_devices(device_type: str) -> str:
    """Asks the built-in provider, if it can tell: a session only prints that a device is absent."""
    ask = getattr(onnxruntime.capi._pybind_state, "get_available_openvino_device_ids", list)
    if not (present := list(ask())):
        return device_type
    if device_type in OPENVINO_MODES:
        # As for the plugin, a mode alone stands for all devices. The first is the preferred one.
        return f"{device_type}:{','.join(sorted(present, key=lambda name: name == 'CPU'))}"
    # GPU and GPU.0 are one device, which is listed under either name.
    names = {*present, *(name.partition(".")[0] for name in present)}
    if "GPU" in names:
        names.add("GPU.0")
    if not names.issuperset(device_type.rpartition(":")[2].split(",")):
        raise _absent_device("OpenVINO", device_type, present)
    return device_type


def _check_vitis_options(options: dict[str, str]) -> None:
    for key, value in options.items():
        if key in _VITIS_FILES and not os.path.isfile(value):
            raise SettingsError(f"VitisAI's {key} is {value}, but there is no such file")
        if key not in _VITIS_OPTIONS:
            # No error, since each release of Ryzen AI brings new ones.
            log.warning("VitisAI may ignore an %s", unknown("option", key, _VITIS_OPTIONS))


@functools.cache
def installed_plugins() -> dict[str, Any]:
    """The package of each provider, by the functions that ONNX Runtime asks such packages for."""
    plugins: dict[str, Any] = {}
    for module in pkgutil.iter_modules():
        if module.name.startswith(_PACKAGE_PREFIXES):
            try:
                package = import_module(module.name)
                plugins |= {name.removesuffix(SUFFIX): package for name in package.get_ep_names()}
            except (ImportError, OSError, AttributeError) as error:
                log.debug("%s is no usable provider: %s", module.name, error)
    return plugins


def _plugin_devices(name: str, device_type: str | None) -> list[Any]:
    """What to give `add_provider_for_devices`. Empty if the plugin finds no hardware at all."""
    _register(name)
    offered = [d for d in onnxruntime.get_ep_devices() if d.ep_name.startswith(name + SUFFIX)]
    plain = [device for device in offered if device.ep_name == name + SUFFIX]
    if not plain or device_type is None:
        return plain[:1]

    # OpenVINO offers each device once more for each of its modes, as in AUTO:GPU,CPU.
    mode, _, kinds = device_type.upper().rpartition(":")
    if not mode and (in_mode := [d for d in offered if d.ep_name.endswith(f".{kinds}")]):
        return in_mode
    pool = [d for d in offered if d.ep_name.endswith(f".{mode}")] if mode else plain
    chosen = [next((d for d in pool if kind in _kinds(d)), None) for kind in kinds.split(",")]
    if any(device is None for device in chosen) or (len(chosen) > 1 and not mode):
        raise _absent_device(name, device_type, [_kinds(device)[0] for device in plain])
    return chosen


def _absent_device(name: str, device_type: str, present: list[str]) -> DeviceError:
    return DeviceError(
        f"{name} has no device {device_type} here, only {', '.join(present)}. "
        "Check device_type, and that the device's driver is installed."
    )


def _kinds(device: Any) -> list[str]:
    """The names that it answers to, such as GPU.1 and GPU."""
    kind = device.device.type.name
    return [device.ep_metadata.get("ov_device", kind), kind]


def _register(name: str) -> None:
    package = installed_plugins()[name]
    with _registering:
        # The application may have registered it.
        if package.__name__ in _registered or any(
            device.ep_name == name + SUFFIX for device in onnxruntime.get_ep_devices()
        ):
            return
        try:
            # Some plugins take their provider's name from the one that they are registered under.
            path = package.get_library_path()
            onnxruntime.register_execution_provider_library(name + SUFFIX, path)
        except Exception as error:  # ONNX Runtime's exceptions have no common base.
            raise DeviceError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load {package.__name__} ({error}). "
                f"Run: pip install --upgrade onnxruntime {package.__name__}"
            ) from error
        _registered.add(package.__name__)
