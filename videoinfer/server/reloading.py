"""Keeps the pipeline's graph in step with its script and plugin files."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import SettingsError
from ..graph.branch import GraphBuilder
from ..graph.builder import Graph, build
from ..runtime.core import PLACEHOLDER_SOURCE
from ..sources.spec import SourceSpec
from .errors import explain
from .graph_version import GraphVersion
from .shard_group import ShardGroup

log = logging.getLogger(__name__)


class GraphFiles:
    """Reads the graph, and tells when its files have been saved since.

    They are looked at by name, so it makes no difference whether an editor writes in place or
    renames, or whether a link is switched or the file is on another machine.
    """

    def __init__(
        self, make_graph: Callable[[], Graph], script: Path | None, plugins: Sequence[Path]
    ) -> None:
        self.script, self.plugins = script, plugins
        self._make_graph = make_graph
        self._paths = [script, *plugins] if script else []
        self._read = self._seen = self._stamps()

    def _stamps(self) -> list[object]:
        return [_stamp(path) for path in self._paths]

    def read(self) -> GraphVersion:
        self._read = self._stamps()
        return GraphVersion.read(self._make_graph)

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

    def __init__(self, shards: ShardGroup, files: GraphFiles) -> None:
        self.files = files
        self.error: str | None = None
        self.unchecked: str | None = None
        self._shards = shards
        # The last graph before this one that gave results, and its revision.
        self._fallback: tuple[GraphVersion, int] | None = None

    def load_models(self) -> None:
        """With no source: load what a source called "stream", without params, would need."""
        placeholders, self.unchecked = self._placeholders(self._shards.version.graph)
        self._shards.load_spare(placeholders)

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
        log.info("The graph was reloaded, as revision %d.", shards.revision)

    def roll_back_if_failing(self) -> None:
        """Return to the graph before, if a source that ran on it now fails on every frame."""
        if not self._fallback:
            return
        version, revision = self._fallback
        for name, (good_revision, cause) in self._shards.verdicts().items():
            if cause and good_revision >= revision:
                self._fallback, outcome = None, "so the graph before runs again"
                try:
                    self._shards.reconfigure(version, ())
                except Exception as error:
                    outcome = f"and the graph before cannot run again ({explain(error)})"
                self.error = f"every frame of {name} failed, {outcome}: {cause}"
                log.warning("After the reload, %s", self.error)
                return
