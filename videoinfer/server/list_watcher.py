"""The sources of a server's command line, kept in step with its `--sources` list.

Note [A list that is half-written]: one that is cut off between two rows looks like one whose last
rows were deleted. So rows are removed only once the file has been left alone for a while. A cut
inside a row shows, by the missing end of its line.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import SettingsError, VideoInferError
from ..sources.discovery import find_sources
from ..sources.source_list import SourceList, SourceRow
from ..sources.spec import Pace, SourceSpec
from ..util.file_watch import FileWatch
from ..util.urls import hide_logins
from .errors import explain

if TYPE_CHECKING:
    from .source_registry import SourceRegistry

log = logging.getLogger(__name__)

_QUIET_SECONDS, _REMOVAL_SECONDS = 0.25, 3.0
# A list that could not be used is tried again unchanged: it may have been locked, or a disk full.
_RETRY_SECONDS = 5.0


class ListWatcher:
    """Finds the sources that a server is given, and again whenever their list is saved.

    Attributes:
        typed: Those that the arguments gave at the start.
        listed: Those that the list gave then.
    """

    def __init__(
        self, arguments: Sequence[str], path: Path | None, out: Path | None, pace: Pace
    ) -> None:
        self._arguments, self._path, self._out, self._pace = arguments, path, out, pace
        # A pipe can be read only once.
        self._watch = FileWatch([path] if path and os.path.isfile(path) else [])
        self._list = SourceList.read(path) if path else None
        self._retry_at: float | None = None
        self.typed, self.listed = list[SourceSpec](), list[SourceSpec]()
        if self._list:
            self._list.require_no_fault(with_repeats=True)
        if arguments or self._list:
            rows = self._list.rows if self._list else []
            found = find_sources([*arguments, *rows], out=out, pace=pace)
            if found.passed_over:
                log.info("%s", found.passed_over.line())
            lines = self._list.lines_of(found.sources) if self._list else {}
            for source in found.sources:
                (self.listed if source.name in lines else self.typed).append(source)

    def keep_up(self, registry: SourceRegistry) -> None:
        """Call it a few times a second, on the thread that may start sources."""
        is_saved = self._watch.saved()
        if not (is_saved or (self._retry_at and time.monotonic() > self._retry_at)):
            return
        assert self._path and self._list
        self._watch.note_read()
        self._retry_at = time.monotonic()
        try:
            new = SourceList.read(self._path)
            removes = bool(_identities(self._list.rows) - _identities(new.rows))
            new.require_no_fault(with_repeats=True)
            _require_whole(new, self._list, removes)
            if not self._watch.is_quiet_for(_REMOVAL_SECONDS if removes else _QUIET_SECONDS):
                return
            found = find_sources([*self._arguments, *new.rows], out=self._out, pace=self._pace)
            registry.follow(found.sources)
        except VideoInferError as error:
            if not self._watch.is_quiet_for(_QUIET_SECONDS):
                return
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            if (cause := hide_logins(explain(error))) != registry.list_fault:
                log.warning("The sources were not changed: %s", cause)
            registry.list_fault = cause
        else:
            self._list, self._retry_at, registry.list_fault = new, None, None
            log.info("The list was read again, and has %d row(s).", len(new.rows))


def _identities(rows: Sequence[SourceRow]) -> set[object]:
    return {row.name or row.location for row in rows}


def _require_whole(new: SourceList, old: SourceList, removes: bool) -> None:
    """Many editors end no last line, so it takes more. See Note [A list that is half-written]."""
    lines, before = new.text.splitlines(), old.text.splitlines()
    if new.text.endswith(("\n", "\r")) or lines[-1] in before:
        return
    ends_its_lines = old.text.endswith(("\n", "\r"))
    ended = before if ends_its_lines else before[:-1]
    if (removes and ends_its_lines) or any(line.startswith(lines[-1]) for line in ended):
        raise SettingsError(
            f"{new.name}:{len(lines)}: the list seems cut off here. If it is whole, end this line"
        )
