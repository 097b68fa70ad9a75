"""When files begin: by a pattern in their paths, and right across a change of summer time."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from itertools import groupby, pairwise
from pathlib import Path

from ..errors import SettingsError, SourceError
from .names import printable

METADATA = "metadata"

_SHORT_FORMS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M"}
_NUMBERS = {
    "m": "1[0-2]|0?[1-9]",
    "d": "3[01]|[12][0-9]|0?[1-9]",
    "H": "2[0-3]|1[0-9]|0?[0-9]",
    "I": "1[0-2]|0?[1-9]",
    "M": "[1-5][0-9]|0?[0-9]",
    "S": "[1-5][0-9]|0?[0-9]",
    "Y": "(?:19|20|21)[0-9]{2}",
    "y": "[0-9]{2}",
    "j": "[0-3][0-9]{2}",
    "f": "[0-9]{1,6}",
    "s": "[0-9]{10}",
}
_FIELDS = _NUMBERS | dict.fromkeys("aAbB", "[A-Za-z]{3,9}")
_FIELDS |= {"p": "[AaPp][Mm]", "z": "Z|[+-][0-9]{2}(?::?[0-9]{2})?", "Z": "UTC|GMT"}
_RESOLUTIONS = {"f": 0, "S": 1, "s": 1, "M": 60, "H": 3600, "I": 3600}
# By so much, two times that were each cut to a second may disagree with a file's length.
TOLERANCE_SECONDS = 1.5
_WRITING_SECONDS = 60
_FIXED_ZONE = "give a --timezone without summer time, such as Etc/GMT-1 for +01:00"


@dataclass(frozen=True, slots=True)
class StatedTime:
    """The start that a file's path or metadata gives.

    Attributes:
        moment: Without a zone, unless it states one.
        resolution: In seconds.
        rest: The file's stem without the time.
        is_of_folder: It is stated by a folder's name alone.
    """

    path: Path
    moment: datetime
    resolution: float
    rest: str
    is_of_folder: bool = False


class ClockPattern:
    """A `strptime` pattern to be found in paths. `*` stands for any part of one name."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        expanded = re.sub("%.", lambda short: _SHORT_FORMS.get(short[0], short[0]), pattern)
        tokens = re.findall("%.?|.", expanded, re.DOTALL)
        self._fields = [token[1:] for token in tokens if token[0] == "%" and token != "%%"]
        self._check(set(self._fields))
        self._is_utc = bool(re.search(r"%[HMSf][ _.-]?(Z(?![A-Za-z])|UTC|GMT)", expanded))
        self._resolution = min(_RESOLUTIONS.get(field, 86400) for field in self._fields)
        is_number = [False, *(token[1:] in _NUMBERS for token in tokens), False]
        parts = ["(?<![0-9])" * is_number[1]]
        for at, token in enumerate(tokens):
            if field := _FIELDS.get(token[1:]):
                # Only a number that stands apart may lack its leading zero.
                is_padded = is_number[at] or is_number[at + 2]
                parts.append(f"({field.replace('0?', '0') if is_padded else field})")
            else:
                parts.append("[^/]*" if token == "*" else re.escape(token[-1]))
        # Phones put milliseconds straight after the seconds.
        parts.append("(?![0-9])" * (is_number[-2] and tokens[-1] not in ("%S", "%s")))
        self._regex = re.compile(f"(?=({''.join(parts)}))")

    def _check(self, fields: set[str]) -> None:
        has_day = "j" in fields or ("d" in fields and fields & set("mbB"))
        if unknown := sorted(fields - _FIELDS.keys()):
            problem = f"has %{unknown[0]}, which is none of %{' %'.join(_FIELDS)}"
        elif not ("s" in fields or (has_day and fields & set("Yy"))):
            problem = "lacks a year, month or day: give one such as %Y%m%d_%H%M%S, or `metadata`"
        elif "I" in fields and "p" not in fields:
            problem = "has %I without %p: the hours from 00 to 23 are %H"
        else:
            return
        raise SettingsError(f"the clock's pattern {self._pattern!r} {problem}")

    def find(self, path: Path) -> StatedTime | None:
        """The first time in the file's name, or else in that of the nearest folder."""
        text = path.as_posix()
        name_at = len(text) - len(path.name)
        matches = self._regex.finditer(text)
        for match in sorted(matches, key=lambda match: text.count("/", match.end(1))):
            with suppress(ValueError):
                moment = self._moment(dict(zip(self._fields, match.groups()[1:], strict=True)))
                start, end = (max(0, at - name_at) for at in match.span(1))
                rest = path.stem[:start] + path.stem[end:]
                return StatedTime(path, moment, self._resolution, rest, is_of_folder=not end)
        return None

    def _moment(self, values: dict[str, str]) -> datetime:
        if "s" in values:
            return datetime.fromtimestamp(float(f"{values['s']}.{values.get('f', 0)}"), UTC)
        is_utc = values.pop("Z", None) or self._is_utc
        if len(values.get("z", "")) == len("+01"):
            values["z"] += "00"
        moment = datetime.strptime(" ".join(values.values()), "%" + " %".join(values))
        return moment.replace(tzinfo=UTC) if is_utc and not moment.tzinfo else moment


def start_times(
    files: Sequence[StatedTime], zone: tzinfo, length_of: Callable[[Path], float | None]
) -> list[float]:
    """In seconds since 1970, for the files of one camera in the natural order of their `rest`.

    Raises SourceError for a time that the zone skips, or has twice with nothing to tell which.
    """
    choices = [_meanings(file, zone) for file in files]
    unsure = [at for at, own in enumerate(choices) if len(own) > 1]
    unsure.sort(key=lambda at: files[at].moment.date())
    for _, night in groupby(unsure, lambda at: files[at].moment.date()):
        _settle(list(night), files, choices, length_of)
    if left := [files[at] for at in unsure if len(choices[at]) > 1]:
        more = f" (and {len(left) - 1:,} more)" * (len(left) > 1)
        raise SourceError(
            f"{printable(str(left[0].path))}{more}: {left[0].moment} comes twice in {zone}, as "
            "summer time ends, and the other files do not tell which is meant. Put the offset "
            f"into the names and %z into the pattern, or run these files apart and {_FIXED_ZONE}"
        )
    return [own[0] for own in choices]


def _meanings(file: StatedTime, zone: tzinfo) -> list[float]:
    if file.moment.tzinfo:
        return [file.moment.timestamp()]
    first, second = (file.moment.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    if first > second:
        raise SourceError(
            f"{printable(str(file.path))}: {file.moment} does not exist in {zone}, as summer time "
            f"begins. If the camera's clock does not change, {_FIXED_ZONE}"
        )
    return sorted({first, second})


def _settle(
    night: list[int],
    files: Sequence[StatedTime],
    choices: list[list[float]],
    length_of: Callable[[Path], float | None],
) -> None:
    """Leave one choice to each file of a repeated hour for which there is evidence."""
    earliest = choices[night[0]][0]
    near = [at for at, own in enumerate(choices) if abs(own[0] - earliest) < 6 * 3600]
    for at, fold in _folds_by_name(night, near, files).items():
        choices[at] = [choices[at][fold]]
    if all(len(choices[at]) == 1 for at in night):
        return
    lengths = {at: length for at in near if (length := length_of(files[at].path))}
    for at in night:
        with suppress(OSError):
            # A copy has a later time, which fits neither.
            written = files[at].path.stat().st_mtime - lengths.get(at, 0)
            fitting = [start for start in choices[at] if abs(written - start) < _WRITING_SECONDS]
            choices[at] = fitting or choices[at]
    while found := _adjoining(lengths, choices):
        for at, start in found.items():
            choices[at] = [start]


def _folds_by_name(
    night: list[int], near: list[int], files: Sequence[StatedTime]
) -> dict[int, int]:
    """By a counter in the names, or by the ending that a recorder gives to a name it has used."""
    steps_back = [b for a, b in pairwise(near) if files[b].moment <= files[a].moment]
    is_counted = len({files[at].rest for at in near}) == len(near)
    if is_counted and len(steps_back) == 1 and steps_back[0] in night[1:]:
        return {at: int(at >= steps_back[0]) for at in night}
    usual = {files[at].rest for at in {*near} - {*night}}
    marked = {at for at in night if files[at].rest not in usual}
    plain = {files[at].moment for at in night if at not in marked}
    if len(usual) != 1 or not marked or not plain >= {files[at].moment for at in marked}:
        return {}
    twice = {files[at].moment for at in marked}
    return {at: int(at in marked) for at in night if files[at].moment in twice}


def _adjoining(lengths: dict[int, float], choices: list[list[float]]) -> dict[int, float]:
    """The starts that follow from one file beginning where another ends, and no third does."""
    options = [(at, start) for at in lengths for start in choices[at]]
    options.sort(key=lambda option: option[1])
    links = [
        (before, after)
        for before in options
        for after in options
        if abs(before[1] + lengths[before[0]] - after[1]) <= TOLERANCE_SECONDS
        and before[0] != after[0]
        and before[1] < after[1]
    ]
    claims: dict[int, set[float]] = {}
    for link in links:
        (a, a_start), (b, b_start) = link
        if any((other[0] == link[0]) != (other[1] == link[1]) for other in links):
            continue
        is_sure = len(choices[a]) == 1 or len(choices[b]) == 1
        # Two unsure files that adjoin in one hour adjoin in the other too.
        if is_sure or choices[a].index(a_start) != choices[b].index(b_start):
            claims.setdefault(a, set()).add(a_start)
            claims.setdefault(b, set()).add(b_start)
    return {at: min(own) for at, own in claims.items() if len(own) == 1 < len(choices[at])}
