"""What the routes ask of a `Searcher`. These run in the `SearchProcess`."""

from typing import TYPE_CHECKING, Any

from ..util.options import unknown
from .errors import HttpError

if TYPE_CHECKING:
    from ..retrieval.hit import Hit
    from ..retrieval.searcher import Searcher


def find_hits(
    searcher: "Searcher", text: str | None, like: str | bytes | None, options: dict[str, Any]
) -> dict[str, Any]:
    """`like` is a hit's id or an image file's content."""
    from .images import image_errors

    # The searcher would take any other `model` or `like` for a file's path.
    names = dict.fromkeys(own.name for own in searcher.models())
    if (model := options["model"]) and model not in names:
        raise HttpError(422, unknown("model", model[:200], names))
    original = _known(searcher, like) if isinstance(like, str) else like
    notes: list[str] = []
    with image_errors():
        hits = searcher.search(text, like=original, note=notes.append, **options)
    return {"hits": hits} | ({"notes": notes} if notes else {})


def find_appearances(searcher: "Searcher", id: str) -> dict[str, Any]:
    return {"hits": searcher.appearances(_known(searcher, id))}


def find_entry(searcher: "Searcher", source: str, track_id: int, wall_time: float | None) -> "Hit":
    if not (hit := searcher.entry(source, track_id, wall_time)):
        raise HttpError(404, "that track is not in the index")
    return hit


def _known(searcher: "Searcher", id: str) -> "Hit":
    if not (hit := searcher.hit(id)):
        raise HttpError(404, "the index has no entry with that id. It may have expired.")
    return hit
