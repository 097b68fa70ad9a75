"""How many threads and how much work in flight suit a device. See docs/architecture.md."""

from __future__ import annotations

from dataclasses import dataclass

from ..devices.base import Device, cpu_count
from ..devices.gpu import GpuDevice


@dataclass(frozen=True)
class Tuning:
    """
    Attributes:
        decode_threads: Threads in the decode pool.
        open_sources: Files that are being read at once.
        codec_threads: FFmpeg's own threads for each software decoder.
        workers: Threads that run batches, each with a stream.
        engine_threads: ONNX Runtime's threads for each model, the calling worker included.
        bytes_in_flight: Decoded frames that one source may have waiting.
    """

    decode_threads: int
    open_sources: int
    codec_threads: int
    workers: int
    engine_threads: int
    bytes_in_flight: int

    @classmethod
    def for_device(cls, device: Device) -> Tuning:
        cores = cpu_count()
        if isinstance(device, GpuDevice):
            return cls(16, 16, min(4, cores), 2, min(8, cores), 104 * 2**20)
        workers = min(8, cores)
        readers = max(2, cores // 4)
        return cls(
            readers, readers, 1 if cores < 4 else 2, workers, cores - workers + 1, 52 * 2**20
        )

    def credits(self, frame_bytes: int) -> int:
        """How many frames of that size one source may have between decoder and consumer."""
        return min(32, max(4, self.bytes_in_flight // frame_bytes))
