"""What the index holds. It is stored: see docs/reference/formats.md."""

from typing import Any

import msgspec


class IndexModel(msgspec.Struct, frozen=True, kw_only=True):
    """A model that has given vectors. Those of two fingerprints are never compared.

    Attributes:
        length: Of its vectors.
        file: A name on the hub or an absolute path. With `settings`, it loads the model again.
    """

    fingerprint: str
    name: str
    length: int
    file: str
    settings: dict[str, Any] = {}


class IndexEntry(msgspec.Struct, frozen=True, kw_only=True):
    """A track, or a whole scene, without its vector.

    Attributes:
        id: Unique among a model's entries. An entry replaces the one that had its id.
        track_id: None for a scene.
        start: The `time` of its first record, and `end` that of its last.
        wall_start: Likewise for `wall_time`, if the source has a clock, as is `wall_end`.
        frame: That of its best view, to which `time`, `box`, `file` and `thumbnail` belong.
        file: Which of a joined source's files has that frame.
        quality: Of that view, from 0 to 1: by size, sharpness, score and occlusion.
        thumbnail: A JPEG's path below the output folder.
        last_frame: The last that had been read when it was stored. A resumed job needs it.
    """

    id: str
    source: str
    track_id: int | None
    label: str
    start: float
    end: float
    wall_start: float | None
    wall_end: float | None
    frame: int
    time: float
    box: tuple[float, float, float, float]
    file: str | None
    quality: float
    thumbnail: str
    is_live: bool
    last_frame: int
