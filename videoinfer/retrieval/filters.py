"""From a user's filters to the store's."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import date, datetime, time
from difflib import get_close_matches
from numbers import Real
from pathlib import Path

from ..errors import SettingsError
from ..sinks.index.store import IndexCount, IndexFilter
from ..sinks.timezone import read_timezone
from ..util.timezones import zone_named

Names = str | Iterable[str] | None
When = float | str | date | None
# No source is 31 years long, so a larger number is a `wall_time`.
_MIN_WALL_TIME = 1e9
# In the year 5138. A larger number is a mistake, such as milliseconds, and would match nothing.
_MAX_WALL_TIME = 1e11
_MAX_NAMES = 1000
_PLAYER_TIME = re.compile(r"(?:(\d{1,6}):)?(\d{1,6}):([0-5]\d(?:\.\d+)?)")


def parse_filter(
    folder: Path,
    counts: Collection[IndexCount],
    source: Names,
    label: Names,
    start: When,
    end: When,
    note: Callable[[str], None],
    has_clock: Callable[[set[str]], bool],
) -> IndexFilter:
    """Check the filters of a search. Raises SettingsError.

    `counts` tell which sources and labels the index has, and `note` is warned of any other name.
    `has_clock` says whether any of a set of sources has wall times.
    """
    sources = _names("source", source, (count.source for count in counts), note)
    for given in start, end:
        if isinstance(given, str) and _PLAYER_TIME.fullmatch(given.strip()) and has_clock(sources):
            raise SettingsError(
                f"{given.strip()} may be a time of day or a place in the video: give a date and "
                "time, such as 2026-03-01T14:30, or seconds of the source's own time"
            )
    first, last = _bound("start", start, folder), _bound("end", end, folder)
    for low, high in zip(first, last, strict=True):
        if low is not None and high is not None and low > high:
            raise SettingsError(f"start ({start}) is after end ({end})")
    return IndexFilter(
        sources=sources,
        labels=_names("label", label, (count.label for count in counts), note),
        start=first[0],
        end=last[0],
        wall_start=first[1],
        wall_end=last[1],
    )


def filter_counts(counts: list[IndexCount], filter: IndexFilter) -> list[IndexCount]:
    """The counts of the filter's sources and labels. Its times are not applied."""
    if not (filter.sources or filter.labels):
        return counts
    return [
        count
        for count in counts
        if (not filter.sources or count.source in filter.sources)
        and (not filter.labels or count.label in filter.labels)
    ]


def _names(kind: str, given: Names, stored: Iterable[str], note: Callable[[str], None]) -> set[str]:
    """The stored spellings of these names. An unknown one is kept, so that it matches nothing."""
    if given is None:
        return set()
    known = set(stored)
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if len(names) > _MAX_NAMES or not all(isinstance(name, str) for name in names):
        raise SettingsError(f"{kind} must be a name, or a list of at most {_MAX_NAMES:,} names")
    chosen = {name for name in names if name in known}
    unknown = []
    for name in (name for name in names if name not in known):
        alike = {other for other in known if other.casefold() == name.strip().casefold()}
        chosen |= alike or {name}
        unknown += [] if alike else [name]
    if unknown:
        close = get_close_matches(unknown[0][:200], known, 1)
        hint = f": did you mean {close[0]!r}?" if close else ""
        note(f"no entry has the {kind} {', '.join(map(repr, unknown)):.200}{hint}")
    return chosen


def _bound(name: str, given: When, folder: Path) -> tuple[float | None, float | None]:
    """As (seconds of the source's own time, seconds since 1970), of which at most one is set."""
    value: object = given
    if value is None:
        return None, None
    if isinstance(given, str):
        # The last parser that accepts the text wins.
        for parse in datetime.fromisoformat, date.fromisoformat, _seconds:
            with suppress(ValueError):
                value = parse(given.strip().upper())
    with suppress(OverflowError, ValueError):
        if isinstance(value, Real) and abs(seconds := float(value)) < _MAX_WALL_TIME:
            return (seconds, None) if seconds < _MIN_WALL_TIME else (None, seconds)
        if isinstance(value, date):
            # A date stands for its whole day.
            edge = time.min if name == "start" else time.max
            moment = value if isinstance(value, datetime) else datetime.combine(value, edge)
            zone = moment.tzinfo or zone_named(read_timezone(folder))
            return None, moment.replace(tzinfo=zone).timestamp()
    raise SettingsError(
        f"{name} cannot be {given!r:.60}: give seconds of the source's own time, such as 90 or "
        "1:30, or a date and time, such as 2026-03-01T14:30"
    )


def _seconds(text: str) -> float:
    """From 90, 90S or 1:30. Raises ValueError."""
    if match := _PLAYER_TIME.fullmatch(text):
        hours, minutes, seconds = map(float, match.groups("0"))
        return 3600 * hours + 60 * minutes + seconds
    if re.fullmatch(r"20\d{6}", text):
        raise ValueError("it is a date")
    return float(text.removesuffix("S"))
