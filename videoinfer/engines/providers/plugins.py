"""Providers that come as packages beside ONNX Runtime, and the hardware that they offer."""

from __future__ import annotations

import functools
import logging
import pkgutil
import threading
from importlib import import_module
from typing import Any

import onnxruntime

from ...errors import DeviceError

log = logging.getLogger(__name__)

SUFFIX = "ExecutionProvider"
_PACKAGE_PREFIXES = ("onnxruntime_ep_", "onnxruntime_qnn")
_registering = threading.Lock()
_registered: set[str] = set()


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


def plugin_devices(name: str, device_type: str | None) -> list[Any]:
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
        raise absent_device(name, device_type, [_kinds(device)[0] for device in plain])
    return chosen


def absent_device(name: str, device_type: str, present: list[str]) -> DeviceError:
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
