"""NVDEC through PyNvVideoCodec, with the frames left in device memory and thrown away."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path

from ..workload import MIXED_SIZES
from .endless import Work, rates_by_processes

# A stream uses one engine, and two streams for each of seven engines keep them full.
STREAMS = 16


class Decoder:
    """One NVDEC session for any number of files of one format, since opening one is slow."""

    def __init__(self, example: Path, **cuda_handles: int) -> None:
        # Importing it needs NVIDIA's driver.
        import PyNvVideoCodec

        self._open = PyNvVideoCodec.CreateDemuxer
        codec = self._open(filename=str(example)).GetNvCodecId()
        self._decoder = PyNvVideoCodec.CreateDecoder(
            gpuid=0, codec=codec, usedevicememory=True, **cuda_handles
        )

    def frames(self, path: Path) -> Iterator:
        """NV12 frames. The decoder writes over each once the next is asked for."""
        demuxer = self._open(filename=str(path))
        # The last packet is an empty one, which drains the decoder.
        for packet in demuxer:
            yield from self._decoder.Decode(packet)


def _prepare(paths: list[Path]) -> Work:
    # If threads race to import it and it fails, all but one get a misleading error.
    import PyNvVideoCodec  # noqa: F401

    def decode(_thread: int) -> Iterator[int]:
        decoder = Decoder(paths[0])
        for path in cycle(paths):
            for _ in decoder.frames(path):
                yield 1

    return decode


def nvdec_rates(paths: list[Path], process_counts: list[int]) -> dict[int, float]:
    """Frames a second of all engines by processes: several escape the GIL, but share the GPU."""
    return rates_by_processes(partial(_prepare, paths), process_counts, STREAMS, seconds=3)


def reconfiguring_rate(paths: list[Path], frame_count: int) -> float:
    """Frames a second over files of mixed formats, from the first frame to the last.

    Each thread takes the files as they come, and keeps one decoder for each codec.
    """
    import PyNvVideoCodec

    waiting, times = deque([*paths, *[None] * STREAMS]), []
    max_width, max_height = max(MIXED_SIZES)

    def decode(decoders: dict) -> None:
        sizes = {}
        while path := waiting.popleft():
            demuxer = PyNvVideoCodec.CreateDemuxer(filename=str(path))
            codec, size = demuxer.GetNvCodecId(), (demuxer.Width(), demuxer.Height())
            if codec not in decoders:
                decoders[codec] = PyNvVideoCodec.CreateDecoder(
                    gpuid=0,
                    codec=codec,
                    usedevicememory=True,
                    maxwidth=max_width,
                    maxheight=max_height,
                )
            elif size != sizes[codec]:
                decoders[codec].setReconfigParams(*size)
            sizes[codec] = size
            for packet in demuxer:
                times.extend([time.perf_counter() for _ in decoders[codec].Decode(packet)])

    # They outlive their threads, since closing one would hold up the rest.
    decoders_by_thread = [{} for _ in range(STREAMS)]
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(decode, decoders_by_thread))
    if len(times) != frame_count:
        raise RuntimeError(f"{len(times)} of {frame_count} frames were decoded")
    return (frame_count - 1) / (max(times) - min(times))


def one_decoder_rates(paths: list[Path]) -> dict[int, float]:
    return rates_by_processes(partial(_prepare, paths), [1])
