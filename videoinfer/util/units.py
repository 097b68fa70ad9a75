"""Durations and sizes as people type them: 15m, 7d, 200G."""

import re

from ..errors import SettingsError

_AMOUNT = re.compile(r"\s*(\d{1,15}(?:\.\d+)?)\s*([a-zA-Z]*)\s*")
_SECONDS = {
    word: seconds
    for words, seconds in (
        ("s sec second seconds", 1),
        ("m min minute minutes", 60),
        ("h hour hours", 3600),
        ("d day days", 86_400),
        ("w week weeks", 604_800),
    )
    for word in words.split()
}
_BYTES = {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def parse_duration(text: str, flag: str) -> float:
    """In seconds. A bare number is refused, and so is 6M, since either could mean two things."""
    match = _AMOUNT.fullmatch(text)
    unit = match and match[2] != "M" and _SECONDS.get(match[2].lower())
    if not (match and unit and float(match[1])):
        raise SettingsError(f"{flag} takes a time such as 30s, 15m, 12h, 7d or 2w, not {text!r}")
    return float(match[1]) * unit


def parse_size(text: str, flag: str) -> int:
    """In bytes. G and GB are 10^9, as on a disk's label, and GiB is 2^30."""
    match = _AMOUNT.fullmatch(text)
    unit = match and _BYTES.get(match[2].lower())
    if not (match and unit and float(match[1]) * unit >= 1):
        raise SettingsError(f"{flag} takes a size such as 500M, 200G or 1.5T, not {text!r}")
    return round(float(match[1]) * float(unit))
