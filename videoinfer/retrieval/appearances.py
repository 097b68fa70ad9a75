"""Finds the other tracks of one object."""

from ..sinks.index.database import Match
from ..sinks.index.entry import IndexEntry
from ..sinks.index.store import IndexFilter, IndexStore


def same_object(store: IndexStore, fingerprint: str, own: Match) -> list[tuple[IndexEntry, float]]:
    """With their cosines, and itself among them."""
    found = store.nearest(fingerprint, own[1], 100, IndexFilter(labels=[own[0].label]))
    return [(entry, score) for entry, vector in found if (score := float(vector @ own[1])) > 0.9]
