"""What files' names tell of the recordings that they belong to."""

import re
from collections.abc import Sequence

_CAMERA = re.compile(r"(?<![a-z])(?:cam|camera|ch|chan|channel)[ _-]?([0-9]{1,3})(?![0-9])")
_DATE = r"(?:19|20)[0-9]{2}[-_.]?[01][0-9][-_.]?[0-3][0-9]"
_TIME = r"[0-2][0-9][-_.:h]?[0-5][0-9](?:[-_.:m]?[0-5][0-9])?"
_STAMP = re.compile(rf"(?<![0-9])(?:{_DATE}[^0-9]{{0,4}}{_TIME}|[0-2][0-9]([-_.:][0-5][0-9]){{2}})")
_PART = re.compile(r"(?<![a-z])(?:part|seg|segment|chunk)[ _-]?[0-9]+", re.IGNORECASE)
_NUMBER = re.compile("([0-9]+)")
_SEPARATORS = " _-.()"
# More kinds of name than this are no cameras, but perhaps milliseconds.
_MAX_CAMERAS = 64


def natural_key(name: str) -> list[str | int]:
    """Puts `part2` before `part10`."""
    pieces = _NUMBER.split(name.casefold())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]


def camera_number(stem: str) -> tuple[int, ...]:
    """Those in such words as `cam2` and `ch01`."""
    return tuple(map(int, _CAMERA.findall(stem.casefold())))


def series_of(stem: str) -> tuple[str, tuple[int, ...]]:
    """Equal for names that differ only in their times and counters."""
    return "".join(filter(str.isalpha, stem.casefold())), camera_number(stem)


def without_time(stem: str) -> str | None:
    """None if it has nothing that looks like a time of day."""
    rest, count = _STAMP.subn("", stem)
    return rest if count else None


def time_in(stem: str) -> str | None:
    return match[0] if (match := _STAMP.search(stem)) else None


def are_parts(first: str, other: str) -> bool:
    """Whether they differ only as `part1` and `part2` do, or `_001` and `_002`."""
    if counted := re.fullmatch("(.*[_-])00+[01]", first):
        return bool(re.fullmatch(re.escape(counted[1]) + "[0-9]{3,}", other))
    return _without_part(first) == _without_part(other)


def _without_part(stem: str) -> str:
    return _PART.sub("", stem).casefold().strip(_SEPARATORS)


def _without_counter(stem: str) -> str:
    return re.sub("[0-9]+(?=[^0-9]*$)", "", stem)


def without_counters(stems: Sequence[str]) -> list[str]:
    """Each without the last number in which they differ."""
    keys = [natural_key(stem) for stem in stems]
    if len(set(map(len, keys))) > 1:
        return list(map(_without_counter, stems))
    varying = [at for at in range(1, len(keys[0]), 2) if len({key[at] for key in keys}) > 1]
    return [
        " ".join(str(piece) for at, piece in enumerate(key) if at not in varying[-1:])
        for key in keys
    ]


def two_cameras(stems: Sequence[str], rests: Sequence[str]) -> tuple[int, int] | None:
    """The positions of two files that seem to be from different cameras, if there are such.

    `rests` are the stems without whatever puts them in order. Names that are all different, as
    `morning` and `noon` are, tell nothing.
    """
    marked = [camera_number(stem) for stem in stems]
    letters = [series_of(rest)[0] for rest in rests]
    whole = list(map(_without_part, rests))
    for keys in (marked, letters, whole):
        first: dict[object, int] = {}
        for at, key in enumerate(keys):
            first.setdefault(key, at)
        most = len(keys) if keys is marked else min(_MAX_CAMERAS, 2 * len(keys) // 3)
        if 1 < len(first) <= most:
            one, other, *_ = first.values()
            return one, other
    return None


def after_missing(stems: Sequence[str]) -> set[int]:
    """The positions at which a counter that goes up by one leaves some numbers out."""
    numbers = [[piece for piece in natural_key(stem) if isinstance(piece, int)] for stem in stems]
    steps = [0] * (len(stems) + 1)
    for at in range(1, len(stems)):
        changed = [(a, b) for a, b in zip(numbers[at - 1], numbers[at], strict=False) if a != b]
        # A time of day goes from 59 to 100.
        if len(changed) == 1 and (changed[0][0] % 100, changed[0][1] % 100) != (59, 0):
            steps[at] = changed[0][1] - changed[0][0]
    return {at for at in range(1, len(stems)) if steps[at] > 1 and 1 in steps[at - 1 : at + 2]}
