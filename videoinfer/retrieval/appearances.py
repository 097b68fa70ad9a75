"""Finds the other tracks of one object.

Note [The same object]: no cosine means "the same" for every model. Two strangers may have 0.95 in
SigLIP, and one person 0.8 in OSNet. So a distance (one less the cosine) is judged only beside other
distances. A track must be far nearer than its class is as a rule, and clearly nearer than any
rival: a track that was in view together with either of the two, and so is another object.
"""

from statistics import median

from ..sinks.index.database import Match
from ..sinks.index.entry import IndexEntry
from ..sinks.index.store import IndexFilter, IndexStore

_NEIGHBOURS = 200
# The largest distance, as a share of the class's median and of the nearest rival's.
_OF_CLASS, _OF_RIVAL = 0.4, 0.7
# If a class is mostly this one object, its median says nothing, but another class's distance does.
# That holds only for good views: in small ones, strangers are as near as this.
_OF_OTHER_CLASS, _GOOD_QUALITY = 0.2, 0.5
# Up to this, two vectors are of the same picture, and differ by compression and rounding.
_NOISE = 0.005
# Blurs look alike, whatever they are of.
_MIN_QUALITY = 0.05


def same_object(store: IndexStore, fingerprint: str, own: Match) -> list[tuple[IndexEntry, float]]:
    """With their cosines, and itself among them. See Note [The same object]."""
    entry, query = own
    found = [(entry, 1.0)]
    if entry.track_id is None:
        return found

    def neighbours(*labels: str) -> list[tuple[IndexEntry, float]]:
        nearest = store.nearest(fingerprint, query, _NEIGHBOURS, IndexFilter(labels=labels))
        return [(other, 1 - float(v @ query)) for other, v in nearest if other.id != entry.id]

    if not (alike := neighbours(entry.label)):
        return found
    unlike = min((far for other, far in neighbours() if other.label != entry.label), default=0)
    usual = median(far for _, far in alike)
    for other, distance in alike:
        quality = min(entry.quality, other.quality)
        limit = max(
            _NOISE,
            _OF_CLASS * usual if quality >= _MIN_QUALITY else 0,
            _OF_OTHER_CLASS * unlike if quality >= _GOOD_QUALITY else 0,
        )
        if distance > limit or _are_together(entry, other):
            continue
        rivals = (
            far
            for rival, far in alike
            if rival is not other and (_are_together(rival, entry) or _are_together(rival, other))
        )
        if all(max(distance, _NOISE) < _OF_RIVAL * far for far in rivals):
            found.append((other, 1 - distance))
    return found


def _are_together(one: IndexEntry, other: IndexEntry) -> bool:
    if (one.source, one.is_live) != (other.source, other.is_live):
        return False
    (start, end), (other_start, other_end) = _span(one), _span(other)
    return start <= other_end and other_start <= end


def _span(entry: IndexEntry) -> tuple[float, float]:
    # A camera's own seconds begin again with each run.
    if entry.wall_start is None or entry.wall_end is None:
        return entry.start, entry.end
    return entry.wall_start, entry.wall_end
