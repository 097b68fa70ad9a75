"""rocDecode through rocPyDecode. Frames stay on the AMD GPU."""

from __future__ import annotations

import av

from .....devices.gpu import GpuDevice
from ..pool import Decoder, DecoderPool, StreamFormat
from .binding import RocBinding
from .decoder import RocDecoder


class RocDecodePool(DecoderPool):
    """Lends rocDecode decoders on one GPU. Raises `DeviceError` where there is no rocDecode."""

    name, title = "rocdecode", "rocDecode"
    gives_true_sizes = True
    conceals_loss = True

    def __init__(self, device: GpuDevice, *, capacity: int) -> None:
        super().__init__(capacity)
        self._binding = RocBinding(device)
        self.codecs = frozenset(codec for codec, _ in self._binding.formats)

    def decoded(self, decoder: Decoder, frame: av.VideoFrame) -> bool:
        return True  # It has no software to turn to.

    def _open(self, wanted: StreamFormat) -> Decoder:
        return RocDecoder(self._binding, wanted)
