"""How many threads and how much work in flight suit a device. See docs/architecture.md."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..devices.base import Device, cpu_count
from ..devices.gpu import GpuDevice
from ..errors import SettingsError

_MOST_OPEN_SOURCES = 1024


@dataclass(frozen=True)
class Tuning:
    """
    Attributes:
        decode_threads: Threads in the decode pool.
        open_sources: Files that are being read at once.
        codec_threads: FFmpeg's own threads for each software decoder.
        workers: Threads that run batches, each with a stream.
        engine_threads: ONNX Runtime's threads for each model, the calling worker included.
        burst_bytes: How much decoded video travels together.
    """

    decode_threads: int
    open_sources: int
    codec_threads: int
    workers: int
    engine_threads: int
    burst_bytes: int

    @classmethod
    def for_device(cls, device: Device, open_sources: int | None = None) -> Tuning:
        cores = cpu_count()
        if isinstance(device, GpuDevice):
            tuning = cls(16, 16, min(4, cores), 3, min(4, cores), 52 * 2**20)
        else:
            workers, readers = min(8, cores), max(2, cores // 4)
            tuning = cls(
                readers, readers, 1 + (cores >= 4), workers, cores - workers + 1, 26 * 2**20
            )
        if open_sources is None:
            return tuning
        if not (isinstance(open_sources, int) and 1 <= open_sources <= _MOST_OPEN_SOURCES):
            raise SettingsError(
                f"open_sources is from 1 to {_MOST_OPEN_SOURCES}, not {open_sources!r}"
            )
        return replace(tuning, open_sources=open_sources)

    def burst(self, frame_bytes: int) -> int:
        """Each hand-over between threads costs a wait for the GIL, so frames travel together."""
        return min(16, max(1, self.burst_bytes // frame_bytes))

    def credits(self, frame_bytes: int) -> int:
        """How many frames one source may have between its decoder and the consumer.

        With sources to spare, others keep the decoders busy while one waits for its results.
        """
        return self.burst(frame_bytes) * (1 if self.open_sources > 2 * self.decode_threads else 2)
