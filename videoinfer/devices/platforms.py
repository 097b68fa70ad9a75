"""Which vendor's GPU a machine has, and loading CuPy for it or saying what is missing."""

import os
import re
import runpy
import shutil
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import DeviceError

# The vendor, and our extra for it.
PLATFORMS = {"cuda": ("NVIDIA", "nvidia"), "hip": ("AMD", "amd")}
DRIVERS = {"cuda": "driver 580 or newer", "hip": "ROCm 7.0"}


def platforms_present() -> list[str]:
    """Those whose driver this machine has, whatever Python has installed."""
    drivers = {"cuda": shutil.which("nvidia-smi"), "hip": os.path.lexists("/dev/kfd")}
    return [platform for platform, found in drivers.items() if found]


def has_rocm_torch() -> bool:
    """Importing torch to ask it would take seconds."""
    spec = find_spec("torch")
    version_file = spec and spec.origin and Path(spec.origin).with_name("version.py")
    return bool(version_file and runpy.run_path(str(version_file)).get("hip"))


def load_cupy(platform: str | None) -> Any:
    """The module `cupy_gpu`. Without a platform, for any whose driver is present."""
    wanted = [platform] if platform else platforms_present()
    likely = wanted[0] if wanted else "cuda"
    if "hip" in wanted and has_rocm_torch():
        # It brings a HIP runtime of its own, and finds no GPU if another has started first.
        import_module("torch")
    try:
        module = import_module(".cupy_gpu", __package__)
    except ImportError as error:
        # CuPy wraps the name of a missing library in twenty lines of advice.
        cause = str(error.__cause__ or error)
        if isinstance(error, ModuleNotFoundError) or not re.search(r"lib(amdhip|hip|roc)", cause):
            raise _install_error(likely, f"needs CuPy ({cause})", "Install") from error
        if likely == "hip":
            raise DeviceError(
                f"CuPy cannot load ROCm ({cause}). Install {DRIVERS['hip']}, with /opt/rocm/lib "
                "on LD_LIBRARY_PATH."
            ) from error
        raise _other_build(likely, "hip") from error
    if wanted and module.PLATFORM not in wanted:
        raise _other_build(likely, module.PLATFORM)
    if module.PLATFORM == "hip" and not shutil.which("hipcc"):
        raise DeviceError("CuPy needs hipcc for kernels. Install it, with /opt/rocm/bin on PATH.")
    return module


def _other_build(wanted: str, found: str) -> DeviceError:
    fault = (
        f"needs CuPy built for {PLATFORMS[wanted][0]}, and this one is for {PLATFORMS[found][0]}"
    )
    return _install_error(wanted, fault, "Uninstall it, and install")


def _install_error(platform: str, fault: str, action: str) -> DeviceError:
    vendor, extra = PLATFORMS[platform]
    if platform not in platforms_present():
        return DeviceError(
            f"this machine shows no {vendor} GPU driver, which the device {platform} needs. "
            f"Install {DRIVERS[platform]}, then run in videoinfer's folder: "
            f'pip install ".[{extra}]"'
        )
    return DeviceError(
        f"the device {platform} {fault}. {action} videoinfer with its [{extra}] extra."
    )
