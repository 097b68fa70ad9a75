"""Opens hardware decoders while the models load, so that the first files find them in the pool.

A driver opens one at a time, which for all of the first files takes seconds, but not the GIL.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ..errors import VideoInferError
from ..media.decode.gop_splitter import DecodeHints
from ..media.decode.video_reader import VideoReader
from ..runtime.format_queue import FormatQueue
from ..runtime.source import RuntimeContext
from ..sources.spec import SourceSpec
from ..util.threads import executor

log = logging.getLogger(__name__)

# More would only spin in the driver.
_THREADS = 4
# Of the GPU's free memory. The models come first, and nobody knows yet what they need.
_MAX_SHARE = 1 / 8
_MAX_SNIFFED, _SNIFFING_SECONDS = 512, 0.05


class _NoRoom(Exception):
    """Another decoder would take more than its share of memory."""


@contextmanager
def opening_decoders(sources: Sequence[SourceSpec], context: RuntimeContext) -> Iterator[None]:
    """Decode a frame of each of the first files in the background, for as long as this lasts."""
    pool, device = context.decoding.hardware, context.device
    if not (pool and pool.memory):
        yield
        return
    room, sizes = _MAX_SHARE * pool.memory.free(), list[int]()
    # All are held to the end, or each would borrow the decoder of the one before.
    readers: list[VideoReader] = []

    def reserve(size: int) -> None:
        sizes.append(size)
        if sum(sizes) > room:
            raise _NoRoom

    def open_file(path: Path) -> None:
        options, hints = replace(context.decoding, sampling=None), DecodeHints(reserve=reserve)
        try:
            with device.activate():
                readers.append(VideoReader(path, options, hints=hints))
        except (VideoInferError, _NoRoom) as error:
            # If it is the file's fault, its source will say so.
            log.debug("no decoder was opened early for %s: %r", path, error)

    count = min(context.sizes.open_sources, context.sizes.decode_threads)
    openers = executor("opener", _THREADS)
    try:
        for path in _first_files(sources, count):
            openers.submit(open_file, path)
        yield
    finally:
        openers.shutdown(cancel_futures=True)
        with device.activate():
            while readers:
                readers.pop().close(keeps_decoder=True)


def _first_files(sources: Sequence[SourceSpec], count: int) -> list[Path]:
    """Spread over the formats as the job will spread them. See Note [Runs of like files]."""
    queue = FormatQueue[Path]()
    files = (source.first_file for source in sources if not source.is_live)
    # Opening a pipe would wait for ever.
    for path in filter(os.path.isfile, dict.fromkeys(islice(files, _MAX_SNIFFED))):
        queue.add(path, path)
    queue.look_ahead(_SNIFFING_SECONDS)
    return list(islice(iter(queue.take, None), count))
