"""Takes a file's entries out of the index, with their thumbnails."""

from pathlib import Path

from ..output_dir import OutputDir
from .search_page import remove_page
from .store import IndexStore


def rewind(
    store: IndexStore,
    folder: Path,
    source: str,
    fingerprint: str | None = None,
    after_frame: int | None = None,
) -> None:
    """Before a file is read: delete what one model, or any, has stored of it after that frame.

    Every thumbnail that has no entry goes too, since a crash may have come between the two.
    """
    if store.delete(source, fingerprint=fingerprint, after_frame=after_frame) and not fingerprint:
        remove_page(folder)
    OutputDir(folder).remove_thumbnails(source, keep=store.thumbnails(source))
