"""When files begin, by a pattern in their paths."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ..errors import SettingsError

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
