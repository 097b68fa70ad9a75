"""Gives each frame of a data set the names of its files."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...errors import SettingsError
from ...sources.discovery import is_still
from ...sources.names import Names, name_key, quoted, utc_stamp
from ..inventory import FolderSource
from .records import LabelledFrame, SourceSurvey

# A file's name may have 255 bytes, and a stamp and a frame's number need some.
_MAX_NAME_BYTES = 200


class Sample(NamedTuple):
    """A frame of a data set.

    Attributes:
        sequence: A file's name for its source, or for one run of a camera.
        stem: A file's name for the frame, without an ending.
        is_still: It is a source by itself, whose name no other frame's picture has.
        is_tracked: Whether any object of its source has a track.
    """

    record: LabelledFrame
    sequence: str
    stem: str
    is_still: bool
    is_tracked: bool


class SampleNames:
    """Names for sources and their frames that are distinct in one flat folder."""

    def __init__(self, sources: list[FolderSource]) -> None:
        short = {own: _flat(own.name, keeps_suffix=not _is_file(own)) for own in sources}
        uses, self._names = Counter(map(name_key, short.values())), Names()
        self._of = {
            own: self._names.claim(
                name if uses[name_key(name)] == 1 else _flat(own.name, keeps_suffix=True)
            )
            for own, name in short.items()
        }

    def samples(
        self, source: FolderSource, survey: SourceSurvey, records: Iterable[LabelledFrame]
    ) -> Iterator[Sample]:
        name = sequence = self._of[source]
        # Its labels are found by the picture's own stem, unless that may be a video's frame.
        video = re.fullmatch(r"(.+?)(?:\.\d{8}T\d{6}Z.*)?_\d{6,}", name)
        is_lone = _is_file(source) and is_still(Path(source.name))
        if is_lone and video and video[1] in self._names:
            name = sequence = self._names.claim(f"{name}~")
            is_lone = False
        last = math.inf
        for record in records:
            # Each run of a camera counts its frames from 0.
            if source.is_live and record.frame <= last:
                sequence = self._names.claim(f"{name}.{utc_stamp(record.seconds)}")
            elif record.frame <= last < math.inf:
                raise SettingsError(
                    f"the results of {quoted(source.name)} have frame {record.frame} after {last}"
                )
            last = record.frame
            stem = sequence if is_lone and not last else f"{sequence}_{last:06d}"
            yield Sample(record, sequence, stem, stem == sequence, survey.has_tracks)


def _is_file(source: FolderSource) -> bool:
    return not (source.is_live or source.first_file)


def _flat(name: str, *, keeps_suffix: bool) -> str:
    name = name if keeps_suffix else name.removesuffix(PurePosixPath(name).suffix)
    return name.replace("/", "_").encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")
