"""Keeps the pipeline's graph in step with its script and plugin files."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import SettingsError
from ..graph.branch import GraphBuilder
from ..graph.builder import Graph, build
from ..runtime.core import PLACEHOLDER_SOURCE, PipelineCore
from ..runtime.live_source import LiveSource
from ..sources.spec import SourceSpec
from .http import explain

log = logging.getLogger(__name__)


class GraphFiles:
    """Reads the graph, and tells when its files have been saved since.

    They are looked at by name, so it makes no difference whether an editor writes in place or
    renames, or whether a link is switched or the file is on another machine.
    """

    def __init__(
        self, make_graph: Callable[[], Graph], script: Path | None, plugins: Sequence[Path]
    ) -> None:
        self.script = script
        self._make_graph = make_graph
        self._paths = [script, *plugins] if script else []
        self._read = self._seen = self._stamps()

    def _stamps(self) -> list[object]:
        return [_stamp(path) for path in self._paths]

    def read(self) -> Graph:
        self._read = self._stamps()
        return self._make_graph()

    def saved(self) -> bool:
        """True once they have changed, and then stayed the same from one call to the next."""
        before, self._seen = self._seen, self._stamps()
        return self._read != self._seen == before


def _stamp(path: Path) -> object:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Reloader:
    """Reloads the graph, and rolls back one that fails. For one thread at a time.

    Attributes:
        error: Why the last reload failed, if it did.
        unchecked: Why the graph cannot be built without a source, if it cannot.
    """

    def __init__(self, core: PipelineCore, files: GraphFiles) -> None:
        self.files = files
        self.error: str | None = None
        self.unchecked: str | None = None
        self._core = core
        # The last graph before this one that gave results, and its revision.
        self._fallback: tuple[Graph, int] | None = None

    def load_models(self, graph: Graph) -> None:
        """With no source: load what a source called "stream", without params, would need."""
        placeholders, self.unchecked = self._placeholders(graph)
        self._core.compile(placeholders)

    def _placeholders(self, graph: Graph) -> tuple[list[SourceSpec], str | None]:
        builder = GraphBuilder(PLACEHOLDER_SOURCE.name)
        try:
            build(graph, builder)
        except SettingsError as error:
            if builder.reads_source:
                return [], explain(error)
        return [PLACEHOLDER_SOURCE], None

    def reload(self) -> None:
        """If it raises, the old graph runs on."""
        core = self._core
        before = core.graph, core.revision
        has_worked = any(camera.good_revision == core.revision for camera in self._cameras())
        try:
            graph = self.files.read()
            placeholders, unchecked = self._placeholders(graph)
            core.reconfigure(graph, placeholders)
        except Exception as error:
            self.error = explain(error)
            log.warning("The graph was not changed: %s", self.error)
            raise SettingsError(self.error) from error
        self.error, self.unchecked = None, unchecked
        self._fallback = before if has_worked else self._fallback
        log.info("The graph was reloaded, as revision %d.", core.revision)

    def roll_back_if_failing(self) -> None:
        """Return to the graph before, if a source that ran on it now fails on every frame."""
        if not self._fallback:
            return
        core, (graph, revision) = self._core, self._fallback
        for camera in self._cameras():
            if camera.good_revision >= revision and (
                cause := camera.lasting_failure(core.revision)
            ):
                self._fallback, outcome = None, "so the graph before runs again"
                try:
                    core.reconfigure(graph, ())
                except Exception as error:
                    outcome = f"and the graph before cannot run again ({explain(error)})"
                self.error = f"every frame of {camera.name} failed, {outcome}: {cause}"
                log.warning("After the reload, %s", self.error)
                return

    def _cameras(self) -> list[LiveSource]:
        return [camera for camera in self._core.cameras() if not camera.finalized]
