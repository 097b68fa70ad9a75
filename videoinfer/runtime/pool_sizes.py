"""How many threads and how much work in flight suit a device. See docs/internals.md."""

from dataclasses import dataclass, replace
from typing import Self

from ..devices.base import Device, cpu_count
from ..devices.gpu import GpuDevice


@dataclass(frozen=True)
class PoolSizes:
    """How many threads there are of each kind, and how many frames a file may have in flight.

    Attributes:
        decode_threads: The most threads that decode files.
        live_threads: Likewise for live sources.
        open_sources: Files that are being read at once.
        codec_threads: FFmpeg's own threads for each software decoder.
        streams: Batches that can run at once.
        spare_threads: Threads for batches, beyond one for each stream.
        engine_threads: ONNX Runtime's threads for each model, the calling thread included.
        source_bytes: How much decoded video one source may have in flight.
        checkpoint_seconds: About how much of a file's work a crash can cost.
    """

    decode_threads: int
    live_threads: int
    open_sources: int
    codec_threads: int
    streams: int
    spare_threads: int
    engine_threads: int
    source_bytes: int
    checkpoint_seconds: float = 2.0

    @classmethod
    def for_device(
        cls, device: Device, open_sources: int | None = None, cores: int | None = None
    ) -> Self:
        """`cores` is this process's share of them, if it does not have them all."""
        cores = cores or cpu_count()
        if isinstance(device, GpuDevice):
            sizes = cls(
                decode_threads=16,
                live_threads=12,
                open_sources=16,
                codec_threads=min(4, cores),
                streams=3,
                spare_threads=2,
                engine_threads=min(4, cores),
                source_bytes=104 * 2**20,
            )
        else:
            sizes = cls(
                decode_threads=max(2, cores // 4),
                live_threads=max(2, cores // 2),
                open_sources=max(2, cores // 4),
                codec_threads=1 if cores < 4 else 2,
                streams=min(8, cores),
                spare_threads=0,
                engine_threads=max(1, cores - 7),
                source_bytes=52 * 2**20,
            )
        return replace(sizes, open_sources=open_sources or sizes.open_sources)

    def batch_frames(self, frame_bytes: int) -> int:
        """How many frames travel together, since each hand-over between threads costs the GIL."""
        return min(16, max(1, self.source_bytes // 2 // frame_bytes))

    def credits(self, frame_bytes: int) -> int:
        """How many frames one source may have between its decoder and the consumer.

        Two batches, so that one decodes while another is inferred. With sources to spare, others
        keep the decoders busy, and one batch each halves the memory.
        """
        batches = 1 if self.open_sources > 2 * self.decode_threads else 2
        return batches * self.batch_frames(frame_bytes)
