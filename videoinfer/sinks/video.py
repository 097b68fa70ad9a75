"""The verb `video`: draws the source's records into a video file or stream.

A file's results wait for their frames to be encoded, so its credits bound the work and its
checkpoints cover its videos. A camera's results go on at once, and its videos drop frames.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import msgspec
import numpy as np

from ..devices.gpu import GpuDevice
from ..errors import SettingsError
from ..media.encode.backends import EncodeOptions, check_url
from ..overlay import DrawOptions
from ..overlay.raster import paint_routine
from ..overlay.scene import LineOrZone
from ..overlay.shapes import shape_routines
from ..overlay.text import check_font
from ..stats import SourceStats, VideoStats
from ..util.options import check_names, not_default, parse_options
from ..util.urls import redact
from .annotated_video import (
    AnnotatedVideo,
    FileVideo,
    OverlayUpdate,
    PublishedVideo,
    RecordedVideo,
    VideoFrame,
)
from .base import ResultBatch, SinkContext, SinkFrame, SinkSource, SourceSink
from .checkpoint import Checkpoint
from .encoder_pool import DroppingQueue, EncoderPool
from .publishing.options import SOURCE


@dataclass(frozen=True, repr=False)
class VideoOptions:
    """The options of one video. Without a `url`, it is a file in the output folder.

    Attributes:
        inherits: It has no `pixelate` of its own, so it covers all that its graph does.
    """

    url: str | None
    draw: DrawOptions
    encode: EncodeOptions
    inherits: bool

    def pixelating(self, of_graph: Sequence[str], of_flag: Sequence[str]) -> Self:
        """With the labels that it must cover, given all of its graph's and those of --pixelate."""
        own = tuple(of_graph) if self.inherits else self.draw.pixelate
        # The flag asks for a covered file, so only a stream can stay clear beside it.
        if own or self.inherits or not self.url:
            own += tuple(label for label in of_flag if label not in own)
        return replace(self, draw=msgspec.structs.replace(self.draw, pixelate=own))

    def shown(self) -> dict[str, Any]:
        """Those that are not at their defaults, with no password, and no folder that may move."""
        shown = not_default(self.draw) | not_default(self.encode)
        if self.url and self.inherits:
            # These are in a job's fingerprint, and what a stream inherits changes no stored file.
            shown.pop("pixelate", None)
        if self.draw.font:
            shown["font"] = Path(self.draw.font).name
        return {"url": redact(self.url)} | shown if self.url else shown


# The videos of a source's graph at some time.
_Wanted = Sequence[VideoOptions]


class VideoSink(SourceSink[VideoOptions]):
    """All the annotated videos of one source."""

    verb, frames = "video", "all"

    def __init__(self, source: SinkSource, context: SinkContext) -> None:
        super().__init__(source, context)
        self._encoders = context.service(EncoderPool)
        # By URL, each with the encoding that it was opened for.
        self._open: dict[str | None, tuple[EncodeOptions, AnnotatedVideo[Any]]] = {}
        self._final_stats: list[VideoStats] = []
        given = self._encoders.threads, context.device, self._add, self._overdue
        self._queue = DroppingQueue(*given) if source.is_live else None

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: str) -> VideoOptions:
        given = {key: value for key, value in values.items() if value is not None}
        known = ("url", *DrawOptions.__struct_fields__, *EncodeOptions.__struct_fields__)
        check_names(given, known, f"{origin}: ")
        is_clear = given.get("pixelate") is False
        if is_clear:
            del given["pixelate"]
        elif isinstance(given.get("pixelate"), str):
            given["pixelate"] = [given["pixelate"]]
        if isinstance(given.get("font"), os.PathLike):
            given["font"] = os.fspath(given["font"])

        def part(schema: type[msgspec.Struct]) -> Any:
            own = {key: value for key, value in given.items() if key in schema.__struct_fields__}
            return parse_options(schema, own, origin)

        draw = part(DrawOptions)
        inherits = not (is_clear or draw.pixelate)
        options = VideoOptions(given.get("url"), draw, part(EncodeOptions), inherits)
        if options.url is not None:
            if not isinstance(options.url, str):
                raise SettingsError(f"{origin}: url must be text")
            try:
                check_url(options.url)
            except SettingsError as error:
                raise SettingsError(f"{origin}: {error}") from None
        return options

    @classmethod
    def check(cls, options: VideoOptions, earlier: Sequence[VideoOptions]) -> None:
        if any(other.url == options.url for other in earlier):
            raise SettingsError("a source has one video file, and one video for each url")

    @classmethod
    def require(cls, options: VideoOptions, context: SinkContext) -> None:
        if not options.url:
            context.require_folder(cls.verb)
        if isinstance(context.device, GpuDevice):
            context.device.copies.allow("pixels", "video is encoded from host memory")
        if options.draw.font:
            check_font(options.draw.font)

    @classmethod
    def prepare(cls, options: VideoOptions, context: SinkContext) -> None:
        # The first time, this compiles for seconds, which no frame should wait for.
        shape_routines()
        if context.device.name == "cpu":
            paint_routine()

    def restore(self, source: SinkSource, checkpoint: Checkpoint) -> None:
        for video, state in zip(self._videos(self.options), checkpoint.videos, strict=True):
            video.restore(state)

    def may_block(self, batch: ResultBatch) -> bool:
        return not self._queue

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        frames = [_video_frame(batch, frame) for frame in batch.pictures if self.options]
        if self._queue:
            is_gapless = self.options and not self.context.config.sampling
            self._queue.count_gaps([frame.number for frame in batch.pictures if is_gapless])
            self._queue.put(self.options, frames)
        else:
            self._add(self.options, frames, None)

    def checkpoint(self, source: SinkSource, checkpoint: Checkpoint) -> None:
        with self._encoders.painting(()):
            checkpoint.videos = [video.save() for video in self._videos(self.options)]

    def end(self, source: SinkSource) -> None:
        if self._queue:
            self._queue.close()
        with self._encoders.painting(()):
            for _, video in self._open.values():
                if source.finished and not (self._is_stopped() or source.spec.is_arrays):
                    video.finish(self._is_stopped)

    def interrupt(self) -> None:
        for _, video in list(self._open.values()):
            video.interrupt()

    def close(self) -> None:
        """A file's video that is not finished is left at its last checkpoint."""
        if self._queue:
            self._queue.close()
        try:
            with ExitStack() as closing:
                for _, video in self._open.values():
                    closing.callback(video.close)
                    if self._source.spec.is_arrays:
                        # They cannot be read again, and being stopped is how endless ones end.
                        with self._encoders.painting(()):
                            video.finish(lambda: False)
        finally:
            self._final_stats, self._open = [video.stats() for _, video in self._open.values()], {}

    def stats(self, stats: SourceStats) -> None:
        videos = [video.stats() for _, video in list(self._open.values())] or self._final_stats
        missing = VideoStats(dropped=self._queue.dropped if self._queue else 0)
        stats.videos = [missing.merge(own) for own in videos]

    def _videos(self, wanted: _Wanted) -> list[AnnotatedVideo[Any]]:
        """A new graph changes the drawing at once, and the encoding unless it is a file's."""
        encodings = {options.url: options.encode for options in wanted}
        for url, (encode, video) in list(self._open.items()):
            if encodings.get(url) != encode and not isinstance(video, FileVideo):
                self._open.pop(url)[1].close()
        for options in wanted:
            if options.url not in self._open:
                self._open[options.url] = options.encode, self._new(options)
            self._open[options.url][1].scene.options = options.draw
        return [self._open[options.url][1] for options in wanted]

    def _new(self, options: VideoOptions) -> AnnotatedVideo[Any]:
        spec, config = self._source.spec, self.context.config
        setup = partial(self._encoders.setup, self._source, options.encode)
        if options.url:
            url = options.url.replace(SOURCE, quote(spec.name))
            return PublishedVideo(url, options.draw, setup, paced=not spec.is_live)
        assert config.out
        if spec.is_live:
            return RecordedVideo(spec.name, options.draw, setup, self.context)
        return FileVideo(config.out, spec, options.draw, setup, config.checkpoints)

    def _overdue(self) -> RecordedVideo | None:
        _, video = self._open.get(None, (None, None))
        return video if isinstance(video, RecordedVideo) and video.is_overdue else None

    def _is_stopped(self) -> bool:
        return self.context.closed or (self._source.finalized and not self._source.is_live)

    def _add(self, wanted: _Wanted, frames: list[VideoFrame], missed: OverlayUpdate | None) -> None:
        """`missed` is the latest update among the frames that were dropped before these."""
        videos = [] if self._is_stopped() else self._videos(wanted)
        if missed:
            for video in videos:
                video.scene.update(*missed)
        with self._encoders.painting(videos) as painter:
            for frame, video in product(frames, videos):
                if not self._is_stopped():
                    video.add(frame, painter)


def _video_frame(batch: ResultBatch, frame: SinkFrame) -> VideoFrame:
    update = None
    if (index := frame.index) is not None:
        result, end = batch.result(index), batch.ends[index]
        # A copy, since whoever consumes a camera's results may change them meanwhile.
        result.objects = result.objects[np.arange(len(result.objects))]
        if batch.detectors is not None:
            # Nodes may share a model, and the run of one must not clear what another has found.
            result.objects.models = batch.detectors[end - len(result.objects) : end]
        figures = [LineOrZone.of(own, index) for own in batch.totals]
        update = OverlayUpdate(result, frame.ran, figures)
    return VideoFrame(frame.picture, frame.seconds, frame.wall_time, update, frame.regions)
