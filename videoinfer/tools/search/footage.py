"""Finds the files that hold a hit's seconds: its source's own, or what was recorded of it."""

import os
from bisect import bisect_left, bisect_right
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from ...devices.base import cpu_count
from ...errors import SourceError
from ...jobs.checkpoint_store import SourceEntry
from ...media.decode.demuxer import MAIN_TRACK
from ...media.decode.session import DecodeOptions
from ...media.encode.muxer import MAX_GAP_SECONDS
from ...retrieval.hit import Hit
from ...sinks.live_files import parse_path
from ...sinks.stored import StoredFrame
from ...sources.joined_signature import placed_parts
from ...sources.names import printable
from ..inventory import FolderSource, Inventory
from ..originals import VideoFile, decoding_of, original, original_part, track_of

# Records round their times.
_ROUNDING_SECONDS = 1e-4
# A recording's name gives its start only to a second.
_STAMP_SECONDS = 1.0
_MAX_OPEN_FILES = 32


class Footage:
    """The video of an output folder's sources. For one thread at a time."""

    def __init__(self, folder: Path) -> None:
        # A pipeline in Python may have stored nothing but the index.
        self._inventory = Inventory(folder, may_be_empty=True)
        self._decoding = DecodeOptions(codec_threads=cpu_count())
        # Hits of one file share what has been learned of its keyframes, which keeps it open.
        self._file = lru_cache(_MAX_OPEN_FILES)(VideoFile)

    def is_joined_folder(self, folder: Path) -> bool:
        """Whether a video that is put there would become a part of a source."""
        path = os.fsencode(os.path.realpath(folder))
        entries = (source.entry for source in self._inventory.sources)
        return any(
            own and own.stamp and own.stamp.parts and os.path.realpath(own.path) == path
            for own in entries
        )

    def files_of(self, hit: Hit) -> list[VideoFile]:
        """In order. Raises SourceError, with the reason, if it has none that may be shown."""
        source = self._inventory.find(hit.source, is_live=hit.is_live)
        if source and _is_recorded_clear(source):
            raise SourceError("it is pixelated, but not in the annotated video that was kept")
        if hit.is_live:
            return self._recordings(source, hit)
        if not (source and (entry := source.entry)):
            raise SourceError("the folder does not say where it lies. Index it with videoinfer run")
        if not ((stamp := entry.index_stamp) and source.stats):
            raise SourceError("its job has stored no checkpoint yet")
        if not source.is_known_unpixelated:
            return [self._annotated(source, hit)]
        if stamp.parts:
            return self._parts(entry, hit)
        return [self._file(original(entry, stamp), decoding_of(entry), track_of(entry), 0.0)]

    def _parts(self, entry: SourceEntry, hit: Hit) -> list[VideoFile]:
        stamp, files = entry.index_stamp, []
        assert stamp
        placed = placed_parts(stamp)
        # A time belongs to the last file that was opened before it.
        opened = [part.previous for part in placed]
        first, last = (bisect_left(opened, t - _ROUNDING_SECONDS) - 1 for t in (hit.start, hit.end))
        for index in range(first, last + 1) if opened else ():
            # One that gave no frame, as a damaged still, shares its place with the next.
            if index < last and opened[index] == opened[index + 1]:
                continue
            part = placed[index]
            path = original_part(entry, stamp, index, part.name)
            files.append(self._file(path, decoding_of(entry), MAIN_TRACK, part.first))
        if hit.file not in {printable(file.path.name) for file in files}:
            raise SourceError(f"its job has not stored where {hit.file} lies. Let it finish")
        return files

    def _annotated(self, source: FolderSource, hit: Hit) -> VideoFile:
        """What the job has covered is hidden only in the video that it wrote."""
        assert source.stats
        if not source.stats.finished:
            raise SourceError("it may be pixelated, so its job must finish first")
        if not (source.videos and os.path.isfile(source.videos[0])):
            raise SourceError("it is pixelated, and has no annotated video to cut from")
        joined = source.stats.joined
        if joined and joined.gap_seconds > MAX_GAP_SECONDS - 2:
            gaps = [gap for gap in joined.gaps if gap.time < hit.end]
            is_listed = len(gaps) < len(joined.gaps) or len(gaps) == joined.gap_count
            if not is_listed or any((gap.seconds or 0) > MAX_GAP_SECONDS - 2 for gap in gaps):
                raise SourceError(
                    "it is pixelated, and its annotated video has other times after a gap of "
                    "six hours. Run the files after that gap as a job of their own"
                )
        return self._file(source.videos[0], self._decoding, MAIN_TRACK, 0.0)

    def _recordings(self, camera: FolderSource | None, hit: Hit) -> list[VideoFile]:
        assert hit.wall_start is not None and hit.wall_end is not None
        if not (camera and camera.videos):
            raise SourceError("a live source's clips are cut from its recordings: give it --video")
        named = [(parse_path(path.name), path) for path in camera.videos]
        starts = {file.start: path for file, path in named if file and file.start <= hit.wall_end}
        stamps = sorted(starts)
        stamps = stamps[max(0, bisect_right(stamps, hit.wall_start) - 1) :]
        times = self._times_at(camera, stamps, hit.wall_end) if stamps else {}
        return [self._file(starts[at], self._decoding, MAIN_TRACK, times[at]) for at in times]

    def _times_at(
        self, camera: FolderSource, stamps: list[float], until: float
    ) -> dict[float, float]:
        """The camera's `time` as its recordings began, if that was in its run that lasted `until`.

        That time drifts against the clock, and starts again with each run.
        """
        files = camera.files[max(0, bisect_right(camera.starts, stamps[0]) - 1) :]
        times, waiting, last_frame = dict[float, float](), stamps[::-1], -1
        for record in self._inventory.records(replace(camera, files=files), StoredFrame):
            if record.seconds > until + _ROUNDING_SECONDS * 10:
                break
            if record.frame <= last_frame:
                times.clear()
            last_frame = record.frame
            while waiting and record.seconds >= waiting[-1]:
                stamp = waiting.pop()
                seconds = record.time - max(0, record.seconds - stamp - _STAMP_SECONDS)
                if seconds > -_STAMP_SECONDS:
                    times[stamp] = seconds
            if not (waiting or times):
                break
        return times


def _is_recorded_clear(source: FolderSource) -> bool:
    """Whether its graph pixelates a stream, and has a file with `pixelate = false`."""
    videos = source.stats.videos if source.stats else []
    files = (video for video in videos if "://" not in video.target)
    return any(video.pixelated for video in videos) and any(own.pixelated is False for own in files)
