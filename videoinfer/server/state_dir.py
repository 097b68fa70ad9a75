"""The server's output folder: its lock, its results, its summary and the stored source list."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ..errors import OutputError, SettingsError, writing
from ..jobs.checkpoint_store import CheckpointStore
from ..sinks.output_dir import STATE_FOLDER, OutputDir, read_versioned
from ..sources.names import quoted
from ..util.cache import write_atomically

LIST_FORMAT = 1
# In a folder that a job has written to, summary.json is the job's.
_SECOND_SUMMARY = "serve-summary.json"


class NewSource(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """`url` is a camera's URL, or the path of a file below the folder that --files names."""

    url: str
    name: str | None = None
    params: dict[str, str | int | float | bool] | None = None


class _List(msgspec.Struct):
    """The stored source list."""

    format: int
    sources: list[NewSource]


class StateDir:
    """What a server keeps in its output folder between runs. Making one locks the folder.

    Attributes:
        stored: The source list as it was found.
    """

    def __init__(self, path: Path) -> None:
        self.folder = folder = OutputDir(path)
        self._list_path = path / STATE_FOLDER / "sources.json"
        if os.path.lexists(folder.summary_path) and not os.path.lexists(
            CheckpointStore.path_in(path)
        ):
            raise OutputError(
                f"{folder.summary_path} exists, and there is no record of what made it. "
                "Choose another --out."
            )
        self._ledger = CheckpointStore(path)
        try:
            if self._ledger.entries():
                folder.summary_path = path / _SECOND_SUMMARY
            self.stored = self._read_list()
        except BaseException:
            self.close()
            raise

    def _read_list(self) -> list[NewSource]:
        path = self._list_path
        stored = read_versioned(path, _List, LIST_FORMAT)
        sources = stored.sources if stored else []
        if len({source.name for source in sources if source.name}) < len(sources):
            raise OutputError(f"{path} is damaged: each source needs a name of its own")
        return sources

    def store(self, sources: Iterable[NewSource]) -> None:
        content = msgspec.json.format(msgspec.json.encode(_List(LIST_FORMAT, list(sources))))
        with writing(self._list_path):
            write_atomically(self._list_path, content + b"\n", mode=0o600)

    def has_lost_its_list(self) -> bool:
        """Also locks the folder again, if it has been deleted."""
        self._ledger.renew()
        return not os.path.lexists(self._list_path)

    def require_room(self, name: str) -> None:
        """Results that cannot be written would stop the server, now and after every restart."""
        for below in Path(name).parents:
            path = self.folder.path / below
            if path == self.folder.summary_path or (
                os.path.lexists(path) and not (os.path.isdir(path) and os.access(path, os.W_OK))
            ):
                raise SettingsError(
                    f"the name {quoted(name)} needs a folder that cannot be written below --out"
                )

    def close(self) -> None:
        self._ledger.close()
