"""rocDecode through rocPyDecode. Frames stay on the AMD GPU."""

from __future__ import annotations

import av

from ...devices.gpu import GpuDevice
from ...errors import DeviceError
from .pool import Decoder, DecoderPool, StreamFormat


class RocDecodePool(DecoderPool):
    def __init__(self, device: GpuDevice, *, capacity: int) -> None:
        raise DeviceError("rocDecode is not supported yet.")

    def decoded(self, decoder: Decoder, frame: av.VideoFrame) -> bool:
        return False

    def _open(self, wanted: StreamFormat) -> Decoder:
        raise self.refusal(wanted)
