"""NVDEC through PyNvVideoCodec, with the frames left in device memory and thrown away."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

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


def one_decoder_rates(paths: list[Path]) -> dict[int, float]:
    return rates_by_processes(partial(_prepare, paths), [1])
