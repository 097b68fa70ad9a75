"""Keeps the pipeline's graph in step with its script and plugin files."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import SettingsError
from ..graph.branch import GraphBuilder
from ..graph.builder import Graph, build
from ..runtime.core import PLACEHOLDER_SOURCE
from ..sources.spec import Params, SourceSpec
from ..util.file_watch import FileWatch
from .errors import explain
from .graph_version import GraphVersion
from .shard_group import ShardGroup

log = logging.getLogger(__name__)


class GraphFiles(FileWatch):
    """Reads the graph, and tells when its files have been saved since."""

    def __init__(
        self, make_graph: Callable[[], Graph], script: Path | None, plugins: Sequence[Path]
    ) -> None:
        super().__init__([script, *plugins] if script else [])
        self.script, self.plugins = script, plugins
        self._make_graph = make_graph

    def read(self) -> GraphVersion:
        self.note_read()
        return GraphVersion.read(self._make_graph)


class Reloader:
    """Reloads the graph, and rolls back one that fails. For one thread at a time.

    Attributes:
        error: Why the last reload failed, if it did.
        unchecked: Why the graph cannot be built without a source, if it cannot.
    """

    def __init__(self, shards: ShardGroup, files: GraphFiles) -> None:
        self.files = files
        self.error: str | None = None
        self.unchecked: str | None = None
        self._shards = shards
        # The last graph before this one that gave results, and its revision.
        self._fallback: tuple[GraphVersion, int] | None = None
        # By name, as of the last reload.
        self._params: dict[str, Params] = {}

    def load_models(self) -> None:
        """With no source: load what a source called "stream", without params, would need."""
        placeholders, self.unchecked = self._placeholders(self._shards.version.graph)
        self._shards.load_spares(placeholders)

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
        shards = self._shards
        before = shards.version, shards.revision
        try:
            version = self.files.read()
            placeholders, unchecked = self._placeholders(version.graph)
            shards.await_restored()
            has_worked = any(good == shards.revision for good, _ in shards.verdicts().values())
            shards.reconfigure(version, placeholders)
        except Exception as error:
            self.error = explain(error)
            log.warning("The graph was not changed: %s", self.error)
            raise SettingsError(self.error) from error
        self.error, self.unchecked = None, unchecked
        self._fallback = before if has_worked else self._fallback
        self._params = {name: camera.source.params for name, camera in shards.cameras.items()}
        log.info("The graph was reloaded, as revision %d.", shards.revision)

    def roll_back_if_failing(self) -> None:
        """Return to the graph before, if a source that ran on it now fails on every frame."""
        if not self._fallback:
            return
        (version, revision), cameras = self._fallback, self._shards.cameras
        for name, (good_revision, cause) in self._shards.verdicts().items():
            # Or its new params are to blame, and the other sources must not be touched.
            params = cameras[name].source.params if name in cameras else None
            is_same = params == self._params.get(name, params)
            if cause and good_revision >= revision and is_same:
                self._fallback, outcome = None, "so the graph before runs again"
                try:
                    self._shards.reconfigure(version, ())
                except Exception as error:
                    outcome = f"and the graph before cannot run again ({explain(error)})"
                self.error = f"every frame of {name} failed, {outcome}: {cause}"
                log.warning("After the reload, %s", self.error)
                return
