"""The readers with their settings as keywords, for callers that have no `DecodeOptions` yet."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...config import Sampling
from ...devices.base import Device
from . import gop_splitter, video_reader
from .demuxer import MAIN_TRACK, TrackChoice
from .gop_splitter import GopStats
from .resume_point import ResumePoint
from .session import DecodeOptions


class DecodeHints(gop_splitter.DecodeHints):
    """`DecodeHints` that also carry the sampling in, and the reader's `gop_stats` out."""

    def __init__(self, sampling: Sampling | None = None, device: Device | None = None) -> None:
        super().__init__(device)
        self.sampling, self.stats = sampling, GopStats()

    @property
    def most_decoders(self) -> int:
        return self.stats.max_decoders

    @property
    def obstacle(self) -> str | None:
        return self.stats.sequential_reason


class VideoReader(video_reader.VideoReader):
    """A `VideoReader` that makes its own options."""

    def __init__(
        self,
        path: Path,
        *,
        start: ResumePoint | None = None,
        shortcuts: DecodeHints | None = None,
        choice: TrackChoice = MAIN_TRACK,
        **settings: Any,
    ) -> None:
        hints = shortcuts or DecodeHints()
        options = DecodeOptions(sampling=hints.sampling, rate=choice.rate, **settings)
        super().__init__(path, options, choice=choice, start=start, hints=hints)
        hints.stats = self.gop_stats

    def bookmark(self) -> ResumePoint:
        return self.resume_point()
