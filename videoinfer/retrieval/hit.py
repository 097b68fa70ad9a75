"""What a search gives."""

from typing import Self

import msgspec

from ..sinks.index.entry import IndexEntry

# Entries, each with its score.
Scored = list[tuple[IndexEntry, float]]


class Hit(msgspec.Struct, frozen=True, kw_only=True):
    """A track or a scene that matches a query.

    Attributes:
        source: Its source's name.
        track_id: As in the records. None for a scene.
        label: The class that it had most often, or `scene`.
        start: The `time` of its first record, in seconds.
        end: That of its last.
        frame: The frame of its best view.
        box: Its corners in that frame, in pixels.
        score: Up to 1. For words, how surely they describe it. For a picture, the cosine.
        thumbnail: The absolute path of a JPEG of that view.
        id: Names the entry, as for `like`.
        time: The `time` of that frame.
        wall_start: The `wall_time` of its first record, if the source has a clock.
        wall_end: That of its last.
        file: Which of a joined source's files has that frame.
        is_live: Whether its source is a camera.
        model: The name of the model that gave the score. Two models' scores are not comparable.
    """

    source: str
    track_id: int | None
    label: str
    start: float
    end: float
    frame: int
    box: tuple[float, float, float, float]
    score: float
    thumbnail: str
    id: str
    time: float
    wall_start: float | None
    wall_end: float | None
    file: str | None
    is_live: bool
    model: str

    @classmethod
    def _of(cls, entry: IndexEntry, score: float, model: str) -> Self:
        added = {"score": round(min(float(score), 1.0), 4), "model": model}
        shared = {name: getattr(entry, name) for name in cls.__struct_fields__ if name not in added}
        return cls(**shared, **added)  # type: ignore[arg-type]
