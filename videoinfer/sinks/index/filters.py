"""Which entries a search may give."""

import math
from collections.abc import Collection

import msgspec


class IndexFilter(msgspec.Struct, frozen=True, kw_only=True):
    """Conditions that must all hold. One that is empty or None always does.

    Attributes:
        start: With `end`, a span of the source's own seconds that the entry must overlap.
        wall_start: With `wall_end`, likewise in seconds since 1970. The entry needs a clock.
    """

    sources: Collection[str] = ()
    labels: Collection[str] = ()
    start: float | None = None
    end: float | None = None
    wall_start: float | None = None
    wall_end: float | None = None

    def to_sql(self) -> str:
        """A predicate that means the same to SQLite and to LanceDB, or "" for every entry."""
        names = ("source", self.sources), ("label", self.labels)
        bounds = (
            ("end_time >=", self.start),
            ("start_time <=", self.end),
            ("wall_end >=", self.wall_start),
            ("wall_start <=", self.wall_end),
        )
        terms = [_one_of(column, values) for column, values in names if values]
        terms += [_compared(left, bound) for left, bound in bounds if bound is not None]
        return " AND ".join(terms)


def is_storable(text: str) -> bool:
    """Whether a name can be in the index. One from a command line need not be UTF-8."""
    return not any(letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in text)


def _one_of(column: str, values: Collection[str]) -> str:
    quoted = ["'" + value.replace("'", "''") + "'" for value in values if is_storable(value)]
    return f"{column} IN ({', '.join(quoted)})" if quoted else "1 = 0"


def _compared(left: str, bound: float) -> str:
    # SQL has no word for infinity.
    return "1 = 0" if math.isnan(bound) else f"{left} {min(max(float(bound), -1e300), 1e300):.17e}"
