"""One source's frames on their way into its videos, in order, on the studio's threads.

A file's results wait here for their frames to be encoded, so its credits bound the work and its
checkpoints cover its videos. A camera's results go on at once, and its videos drop frames.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from ..analytics.figures import CountTotals
from ..errors import OutputError, UnreadableState, is_disk_full
from ..graph.video_options import VideoOptions
from ..overlay.painter import Painter
from ..overlay.scene import Figure
from ..sinks.video import FileVideo, OverlayUpdate, Video, VideoFrame, VideoState
from .flow import Passage
from .studio import Studio

if TYPE_CHECKING:
    from .source import Delivery, Source

log = logging.getLogger(__name__)

# For one camera. They hold decoded frames, on the GPU if there is one.
_MAX_WAITING_FRAMES = 16


@dataclass(slots=True, eq=False)
class _Piece:
    """`missed` is the latest of what the frames that were dropped before it had to tell."""

    delivery: Delivery | None
    wanted: Sequence[VideoOptions] = ()
    shots: list[VideoFrame] = field(default_factory=list)
    missed: OverlayUpdate | None = None
    is_last: bool = False


class Film:
    """
    Args:
        deliver: Takes each delivery on from here.
        saved: The states of its videos, if the source goes on from a checkpoint.
        sampled: Whether gaps in a camera's frame numbers are meant.
    """

    def __init__(
        self,
        run: Source,
        studio: Studio,
        deliver: Callable[[Delivery], None],
        saved: Sequence[tuple[VideoOptions, VideoState]] = (),
        sampled: bool = False,
    ) -> None:
        self._run, self._studio, self._deliver = run, studio, deliver
        self._is_live = run.source.is_live
        self._saved, self._sampled = saved, sampled
        self._videos: dict[str | None, Video[Any]] = {}
        self._reports: list[dict[str, Any]] | None = None
        self._lock = threading.Lock()
        self._pieces: deque[_Piece] = deque()
        self._missed: OverlayUpdate | None = None
        self._dropped = 0
        self._next_number: int | None = None
        self._failed = False
        self._ending = not studio.enrol(self)

    def put(self, delivery: Delivery, passage: Passage | None) -> None:
        """Each of the source's deliveries, from one thread at a time."""
        if passage is None:
            self._queue(_Piece(delivery, is_last=True))
            return
        wanted = passage.plan.videos
        piece = _Piece(delivery, wanted, _shots(delivery, passage) if wanted else [])
        if self._is_live:
            self._deliver(delivery)
            self._count_gaps(passage.burst.given_numbers if wanted and not self._sampled else [])
            if sum(len(waiting.shots) for waiting in self._pieces.copy()) >= _MAX_WAITING_FRAMES:
                self._missed = next((s.news for s in piece.shots[::-1] if s.news), self._missed)
                self._dropped += len(piece.shots)
                return
            piece.delivery, piece.missed, self._missed = None, self._missed, None
        self._queue(piece)

    def _count_gaps(self, numbers: list[int]) -> None:
        """Frames that the camera lost, or gave up for its models' sake, before they came here."""
        if numbers:
            start = numbers[0] if self._next_number is None else self._next_number
            self._dropped += numbers[-1] + 1 - start - len(numbers)
        self._next_number = numbers[-1] + 1 if numbers else None

    def abandon(self) -> None:
        for video in list(self._videos.values()):
            video.interrupt()
        self._queue(_Piece(None, is_last=True))

    def _queue(self, piece: _Piece) -> None:
        with self._lock:
            if not self._ending:
                self._ending = piece.is_last
                self._pieces.append(piece)
                if len(self._pieces) == 1:
                    self._studio.schedule(self)

    def take_turn(self, painter: Painter) -> None:
        piece, started, drawn = self._pieces[0], time.monotonic(), 0.0
        try:
            try:
                if not self._stopped():
                    drawn = self._play(piece, painter)
            finally:
                with self._studio.device.activate():
                    piece.shots.clear()
                if piece.is_last:
                    self._close()
        except BaseException as error:
            self._fail(error)
        self._studio.account(drawn, time.monotonic() - started)
        # After a stop, a checkpoint or an end would claim frames that were never encoded.
        if piece.delivery and not self._studio.closed and (self._run.settled or not self._failed):
            if records := piece.delivery.records:
                waited = time.monotonic() - piece.delivery.made_at
                self._run.video_seconds += waited * len(records.frames)
            self._deliver(piece.delivery)
        with self._lock:
            self._pieces.popleft()
            if self._pieces:
                self._studio.schedule(self)
        if piece.is_last:
            self._studio.dismiss(self)

    def _stopped(self) -> bool:
        return self._studio.closed or self._failed or (self._run.settled and not self._is_live)

    def _play(self, piece: _Piece, painter: Painter) -> float:
        """Gives the seconds that were spent on drawing."""
        for options, state in self._saved:
            self._video(options).restore(state)
        self._saved = ()
        if piece.is_last:
            if self._run.finished:
                for video in self._videos.values():
                    video.finish(self._stopped)
            return 0.0
        videos = [self._video(options) for options in piece.wanted]
        for url, video in list(self._videos.items()):
            if video not in videos and not isinstance(video, FileVideo):
                self._videos.pop(url).close()
        before = sum(video.drawing_seconds for video in videos)
        for video in videos if piece.missed else ():
            video.scene.update(*piece.missed or ())
        for shot in piece.shots:
            for video in videos:
                if self._stopped():
                    return 0.0
                video.add(shot, painter)
        if piece.delivery and (checkpoint := piece.delivery.checkpoint):
            states = [video.save() for video in videos]
            piece.delivery.checkpoint = replace(checkpoint, videos=states)
        return sum(video.drawing_seconds for video in videos) - before

    def _video(self, options: VideoOptions) -> Video[Any]:
        """A new graph changes the drawing at once, and the encoding unless it is a file's."""
        video = self._videos.get(options.url)
        if video and video.options.encode != options.encode and not isinstance(video, FileVideo):
            self._videos.pop(options.url).close()
            video = None
        if not video:
            video = self._studio.open(self._run.source, options, 1 / self._run.frame_seconds)
            self._videos[options.url] = video
        video.scene.options = options.draw
        return video

    def _fail(self, error: BaseException) -> None:
        self._failed = True
        if isinstance(error, OutputError | UnreadableState) and not is_disk_full(error):
            log.warning("%s: %s", self._run.name, error)
            self._run.cancel(str(error))
        else:
            self._studio.on_error(error)

    def _close(self) -> None:
        try:
            for video in self._videos.values():
                video.close()
        finally:
            self._reports = [video.report() for video in self._videos.values()]
            self._videos = {}

    def report(self) -> list[dict[str, Any]]:
        reports = self._reports or [video.report() for video in list(self._videos.values())]
        return [report | {"dropped": report["dropped"] + self._dropped} for report in reports]


def _shots(delivery: Delivery, passage: Passage) -> list[VideoFrame]:
    burst, records = passage.burst, delivery.records
    assert records
    wall_times = burst.given_wall_times or repeat(None)
    shots = list(map(VideoFrame, burst.given_pictures, burst.given_times, wall_times))
    for shot, regions in zip(shots, burst.regions, strict=False):
        shot.regions = regions
    finders = passage.plan.finders
    for index, place in enumerate(burst.places):
        result = records.result(index)
        # A copy, since whoever consumes a camera's results may change them meanwhile.
        result.objects = result.objects[np.arange(len(result.objects))]
        if burst.finders is not None:
            # Nodes may share a model, and the run of one must not clear what another has found.
            nodes = burst.finders[records.ends[index] - len(result.objects) : records.ends[index]]
            result.objects.models = np.array([finders[node] for node in nodes.tolist()], object)
        ran = {name for node, name in finders.items() if burst.blocks[node].ran[index]}
        shots[place].news = OverlayUpdate(
            result, ran, [_figure(tally, index) for tally in records.tallies]
        )
    return shots


def _figure(tally: CountTotals, frame: int) -> Figure:
    figure = tally.figure
    shown = tally.counts[frame, : 2 if figure.KIND == "line" else 1]
    return Figure(figure.KIND, figure.name, figure.points, tuple(map(int, shown)))
