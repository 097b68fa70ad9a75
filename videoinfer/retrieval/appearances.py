"""Finds the other tracks of one object.

Note [The same object]: no cosine means "the same" for every model. Two strangers may have 0.95 in
SigLIP, and one person 0.8 in OSNet. So a distance (one less the cosine) is judged only beside other
distances. A candidate must be far nearer than the median track of its class, and clearly nearer
than any rival. A rival is a track that was in view at the same time as the candidate or as the
sought track, and so is certainly another object.
"""

from statistics import median

from ..sinks.index.database import Match
from ..sinks.index.entry import IndexEntry
from ..sinks.index.store import IndexFilter, IndexStore
from .hit import Scored

_NEIGHBOURS = 200
# The largest distance of a match, as a share of the class's median and of the nearest rival's.
_OF_CLASS, _OF_RIVAL = 0.4, 0.7
# If a class is mostly this one object, its median says nothing, but another class's distance does.
# That holds only for good views: in small ones, strangers are as near as this.
_OF_OTHER_CLASS, _GOOD_QUALITY = 0.2, 0.5
# Up to this, two vectors are of the same picture, and differ by compression and rounding.
_NOISE = 0.005
# Blurs look alike, whatever they are of.
_MIN_QUALITY = 0.05


def same_object(store: IndexStore, fingerprint: str, sought: Match) -> Scored:
    """The sought entry and its object's other tracks, with cosines. See Note [The same object]."""
    entry, query = sought
    found = [(entry, 1.0)]
    if entry.track_id is None:
        return found

    def distances(*labels: str) -> list[tuple[IndexEntry, float]]:
        nearest = store.nearest(fingerprint, query, _NEIGHBOURS, IndexFilter(labels=labels))
        return [(other, 1 - float(v @ query)) for other, v in nearest if other.id != entry.id]

    if not (candidates := distances(entry.label)):
        return found
    other_class = min((d for other, d in distances() if other.label != entry.label), default=0)
    class_median = median(d for _, d in candidates)
    for other, distance in candidates:
        quality = min(entry.quality, other.quality)
        limit = max(
            _NOISE,
            _OF_CLASS * class_median if quality >= _MIN_QUALITY else 0,
            _OF_OTHER_CLASS * other_class if quality >= _GOOD_QUALITY else 0,
        )
        if distance > limit or _are_together(entry, other):
            continue
        rival_distances = (
            d
            for rival, d in candidates
            if rival is not other and (_are_together(rival, entry) or _are_together(rival, other))
        )
        if all(max(distance, _NOISE) < _OF_RIVAL * d for d in rival_distances):
            found.append((other, 1 - distance))
    return found


def _are_together(one: IndexEntry, other: IndexEntry) -> bool:
    """Whether one source had both in view at some time."""
    if (one.source, one.is_live) != (other.source, other.is_live):
        return False
    (start, end), (other_start, other_end) = _span(one), _span(other)
    return start <= other_end and other_start <= end


def _span(entry: IndexEntry) -> tuple[float, float]:
    # A camera's own seconds begin again with each run.
    if entry.wall_start is None or entry.wall_end is None:
        return entry.start, entry.end
    return entry.wall_start, entry.wall_end
