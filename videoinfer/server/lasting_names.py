"""Sources that were given no name keep the one that they got, whichever others come and go."""

import hashlib
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ..sources.names import Names
from ..sources.spec import SourceSpec
from ..util.urls import redact, url_name

# By name, the `_digests` of the location that last had it.
EarlierNames = dict[str, tuple[str, str]]
_MAX_ABSENT = 2048
_NUMBER = re.compile(r"~\d+(?=(\.[^./]*)?$)")


def _digests(location: Path | str) -> tuple[str, str]:
    """Of all of it, and of what stays the same when its password is changed."""
    loose = f"{url_name(location)} {redact(location)}" if isinstance(location, str) else location
    whole, part = (hashlib.sha256(os.fsencode(own)).hexdigest()[:16] for own in (location, loose))
    return whole, part


def with_lasting_names(
    sources: Sequence[SourceSpec], earlier: EarlierNames, reserved: Collection[str]
) -> list[SourceSpec]:
    """Each unnamed source gets the name that it had, or else a free one that is not reserved."""
    taken = Names()
    chosen = {place: taken.claim(s.name) for place, s in enumerate(sources) if s.named}
    digests = {place: _digests(s.location) for place, s in enumerate(sources) if not s.named}
    for kind in (0, 1):
        by_digest = dict[str, list[str]]()
        for name, own in earlier.items():
            by_digest.setdefault(own[kind], []).append(name)
        for place in sorted(digests.keys() - chosen.keys()):
            if free := [n for n in by_digest.get(digests[place][kind], ()) if n not in taken]:
                chosen[place] = taken.claim(free[0])
    for name in reserved:
        if name not in taken:
            taken.claim(name)
    for place in sorted(digests.keys() - chosen.keys()):
        name = sources[place].name
        chosen[place] = taken.claim(_NUMBER.sub("", name) if name in taken else name)
    return [replace(source, name=chosen[place]) for place, source in enumerate(sources)]


def remember_names(earlier: EarlierNames, sources: Collection[SourceSpec]) -> EarlierNames:
    """Those of these sources, and of the latest that are absent, which may be back."""
    present = {s.name: _digests(s.location) for s in sources if not s.named}
    names, places = {source.name for source in sources}, set(present.values())
    absent = [(name, own) for name, own in earlier.items() if not (name in names or own in places)]
    return dict(absent[-_MAX_ABSENT:]) | present
