"""Hardware decoders behind one interface, and the choice between them."""

import re
from collections.abc import Callable

from ....devices.base import Device
from ....devices.gpu import GpuDevice
from ....errors import DeviceError, SettingsError
from .memory import MemoryBudget
from .nvdec import NvdecPool, require_nvdec
from .pool import DecoderPool
from .rocdecode import RocDecodePool
from .vaapi import VaapiPool

__all__ = ["DecoderPool", "choose_decoders", "open_decoders"]


def open_decoders(choice: str, device: Device, *, capacity: int) -> DecoderPool | None:
    """A pool that keeps about `capacity` decoders open, or None for software.

    Raises:
        SettingsError: There is no such choice, or it does not suit the device.
        DeviceError: The decoder is absent, or would copy frames where that is forbidden.
    """
    return _choose(choice, device, capacity)[0]


def choose_decoders(
    choice: str, device: Device, *, capacity: int, credits: Callable[[int], int] | None = None
) -> tuple[DecoderPool | None, str | None]:
    """As `open_decoders`, and why "auto" found no decoder on a GPU.

    With `credits`, a pool whose frames stay on the GPU gets a `MemoryBudget` made from them.
    """
    pool, reason = _choose(choice, device, capacity)
    if credits and isinstance(pool, NvdecPool | RocDecodePool) and isinstance(device, GpuDevice):
        pool.memory = MemoryBudget(lambda: device.memory()[0], capacity, credits)
    return pool, reason


def _choose(choice: str, device: Device, capacity: int) -> tuple[DecoderPool | None, str | None]:
    match = re.fullmatch(r"(auto|software|nvdec|rocdecode)|vaapi(?::(/.+))?", str(choice))
    if not match:
        raise SettingsError(
            f"decoder {choice!r} is not one of auto, software, nvdec, vaapi, "
            "vaapi:/dev/dri/renderDN, rocdecode"
        )
    name, node = match[1] or "vaapi", match[2]
    if name == "software":
        device.copies.allow("pixels", "software decodes into host memory. Use --decoder auto.")
        return None, None
    if name == "vaapi":
        device.copies.allow(
            "pixels", "VAAPI's frames come through host memory. Use nvdec or rocdecode."
        )
        return VaapiPool(device, node, capacity=capacity), None
    if name == "nvdec":
        gpu = _suited(name, device, "cuda")
        require_nvdec()
        return NvdecPool(gpu.index, capacity=capacity), None
    if name == "rocdecode":
        return RocDecodePool(_suited(name, device, "hip"), capacity=capacity), None
    if not isinstance(device, GpuDevice):
        return None, None
    if device.platform == "cuda":
        return NvdecPool(device.index, capacity=capacity), None
    return _best_on_amd(device, capacity)


def _suited(name: str, device: Device, platform: str) -> GpuDevice:
    if isinstance(device, GpuDevice) and device.platform == platform:
        return device
    raise SettingsError(
        f"the decoder {name} needs a {platform} device, and this one is {device.name}. "
        f"Use --device {platform}, or --decoder auto."
    )


def _best_on_amd(device: GpuDevice, capacity: int) -> tuple[DecoderPool | None, str | None]:
    try:
        return RocDecodePool(device, capacity=capacity), None
    except DeviceError as error:
        no_rocdecode = str(error)
    device.copies.allow("pixels", f"only rocDecode keeps frames on an AMD GPU: {no_rocdecode}")
    try:
        return VaapiPool(device, None, capacity=capacity), None
    except DeviceError as error:
        return None, f"{no_rocdecode} As for VAAPI: {error}"
