"""What files' stems tell of their order, and of the cameras that they are from."""

import re
from collections.abc import Hashable, Sequence

_CAMERA = re.compile(
    r"(?:(?<![a-z])(?:cam|camera|ch|chan|channel)[ _-]?|^(?=[0-9]{1,2}_[0-9]{3}))"
    r"([0-9]{1,3})(?![0-9]|[-_.][0-9]{2}[-_.]20[0-9]{2}(?![0-9]))"
)
# As in `cam_2` and `cam002`, where it is the only number.
_COUNTED = re.compile("[^0-9]*(?:[ _-][0-9]+|[0-9]{3})")
_DATE = r"(?:19|20)[0-9]{2}[-_.]?[01][0-9][-_.]?[0-3][0-9]"
_TIME = r"[0-2][0-9][-_.:h]?[0-5][0-9](?:[-_.:m]?[0-5][0-9])?"
_STAMP = re.compile(rf"(?<![0-9])(?:{_DATE}[^0-9]{{0,4}}{_TIME}|[0-2][0-9]([-_.:][0-5][0-9]){{2}})")
_PART = re.compile(r"(?<![a-z])(?:part|seg|segment|chunk)[ _-]?[0-9]+")
_COPY = re.compile(r"(?:[ _-]*(?:copy(?: [0-9]+)?|\((?:[0-9]+|copy)\)))+$|^copy[ _](?:of[ _])?")
_GOPRO = re.compile("^g(?:opr|[phx]([0-9]{2}))([0-9]{4})")
_NUMBER = re.compile("([0-9]+)")

# The positions of two files.
Pair = tuple[int, int]


def _plain(stem: str) -> str:
    """In lower case. GoPro puts the chapter before the recording's number, so those are swapped."""
    return _GOPRO.sub(lambda name: f"gopro{name[2]}_{name[1] or 0}", stem.casefold())


def natural_key(stem: str) -> list[str | int]:
    """Puts `part2` before `part10`."""
    pieces = _NUMBER.split(_plain(stem))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]


def _numbers(stem: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(_plain(stem))))


def letters(stem: str) -> str:
    return "".join(filter(str.isalpha, _plain(stem)))


def prefix(stem: str) -> str:
    """Its letters before the first number or part."""
    return letters(_NUMBER.split(_PART.sub("0", _plain(stem)))[0])


def camera_number(stem: str) -> tuple[int, ...]:
    """As in `cam2`, `ch_01_120000` and `2_120000`."""
    return () if _COUNTED.fullmatch(stem) else tuple(map(int, _CAMERA.findall(stem.casefold())))


def series_of(stem: str) -> tuple[str, tuple[int, ...]]:
    """Equal for stems that differ only in their times and counters."""
    return letters(stem), camera_number(stem)


def time_in(stem: str) -> str | None:
    """What looks like a time of day."""
    return match[0] if (match := _STAMP.search(stem)) else None


def original(stem: str) -> str:
    """Without what a file manager adds to the name of a copy."""
    return _COPY.sub("", stem.casefold())


def are_parts(first: str, other: str) -> bool:
    """Whether they differ only as `part1` and `part2` do, or `_001` and `_002`."""
    if counted := re.fullmatch("(.*[_-])00+[01]", first):
        return bool(re.fullmatch(re.escape(counted[1]) + "[0-9]{3,}", other))
    return len({_PART.sub("", stem.casefold()).strip(" _-.()") for stem in (first, other)}) == 1


def two_kinds(kinds: Sequence[Hashable]) -> Pair | None:
    """Two that differ, unless all do: `morning`, `noon` and `night` are no cameras."""
    return _two_that_differ(kinds) if len(set(kinds)) < len(kinds) else None


def _two_that_differ(kinds: Sequence[Hashable]) -> Pair | None:
    return next(((0, at) for at, kind in enumerate(kinds) if kind != kinds[0]), None)


def two_cameras(stems: Sequence[str]) -> Pair | None:
    """By their cameras' numbers. One without a word before it may be a counter."""
    numbers = list(map(camera_number, stems))
    return two_kinds(numbers) if stems[0][0].isdigit() else _two_that_differ(numbers)


def two_series(stems: Sequence[str]) -> Pair | None:
    """Two that natural order cannot place: `north_1` and `south_2`, or `1_front` and `1_rear`."""
    prefixes, numbers = list(map(prefix, stems)), list(map(_numbers, stems))
    if len({*zip(prefixes, numbers, strict=True)}) == 1:
        # As `720p_a` and `720p_b`.
        return None
    first_with: dict[tuple[int, ...], int] = {}
    for at, own in enumerate(numbers):
        if own and first_with.setdefault(own, at) != at:
            return first_with[own], at
    return two_kinds(prefixes)


def missing_before(stems: Sequence[str]) -> list[int]:
    """For each, how many numbers are left out before it by a counter that goes up by one."""
    numbers, steps = list(map(_numbers, stems)), [0] * (len(stems) + 1)
    for at in range(1, len(stems)):
        changed = [(a, b) for a, b in zip(numbers[at - 1], numbers[at], strict=False) if a != b]
        # A time of day goes from 59 to 100.
        if len(changed) == 1 and (changed[0][0] % 100, changed[0][1] % 100) != (59, 0):
            steps[at] = changed[0][1] - changed[0][0]
    return [
        step - 1 if step > 1 and 1 in steps[at - 1 : at + 2] else 0
        for at, step in enumerate(steps[:-1])
    ]
