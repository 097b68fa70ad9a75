"""The files that a server's clients may add: those below the folder that --files names."""

import os
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ..sources.discovery import is_video_or_folder
from ..sources.names import printable
from ..sources.spec import locate
from ..util.local_cameras import camera_location
from .errors import HttpError

MAX_LISTED_FILES = 1000
_MAX_ENTRIES_READ = 20_000


class AllowedFiles:
    """Keeps clients to URLs, and to the files and local cameras below `root` if there is one."""

    def __init__(self, root: Path | None) -> None:
        self.root = root

    def locate(self, url: str) -> Path | str:
        """A checked URL, a local camera, or a file's real path."""
        if camera := camera_location(url, self.root):
            if self.root and Path(camera).is_relative_to(self.root):
                return camera
            raise HttpError(403, "a camera on the server needs its device below the --files folder")
        location = locate(url, self.root)
        if isinstance(location, str):
            return location
        if self.root is None:
            raise HttpError(
                403, "give a camera's URL, such as rtsp://host/path. Files need the flag --files."
            )
        if real := _real_file(location, self.root):
            return real
        raise HttpError(403, "that is neither a camera's URL nor a file below the --files folder")

    def listing(self) -> list[str]:
        """The videos' relative paths. Where there are too many, those nearest to the top."""
        if (root := self.root) is None:
            return []
        found, folders, unread = list[str](), deque([root]), _MAX_ENTRIES_READ
        while folders and unread and len(found) < MAX_LISTED_FILES:
            with suppress(OSError), os.scandir(folders.popleft()) as listing:
                entries = sorted(islice(listing, unread), key=lambda entry: entry.name)
                unread -= len(entries)
                for entry in filter(is_video_or_folder, entries):
                    # What a link to a folder may lead to is listed under its own path.
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(Path(entry))
                    elif _real_file(Path(entry), root):
                        found.append(Path(entry).relative_to(root).as_posix())
        # A name that is not UTF-8 cannot be sent back.
        return sorted(path for path in found[:MAX_LISTED_FILES] if printable(path) == path)


def _real_file(location: Path, root: Path) -> Path | None:
    # By its spelling first, so that the answer does not depend on what lies outside.
    path, real_root = Path(os.path.normpath(location)), Path(os.path.realpath(root))
    if not (path.is_relative_to(root) or path.is_relative_to(real_root)):
        return None
    real = Path(os.path.realpath(path))
    return real if real.is_relative_to(real_root) and os.path.isfile(real) else None
