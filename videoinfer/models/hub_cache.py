"""Where the exports of the hub's models are kept, and when they are made."""

import logging
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from ..errors import ModelError
from ..util.cache import cache_folder, cache_path, cached_file
from .repository import HubName, Repository
from .settings import text_tower_beside

log = logging.getLogger(__name__)

# Raise this when a change to the export outdates cached files.
_RECIPE = 1
# Beside a branch's export: a line with its repository and commit, and one with the branch.
_ORIGIN = "origin-1.txt"
_CONFIG = "hub-config.json"


class CachedExport:
    """One revision of a repository in the cache. Each of its files is made when first asked for.

    A branch is looked up once, so that a model neither changes nor needs the network again. Its
    export also serves for the commit that it came from, by which an index names its model.

    Args:
        pin: The commit that stands for the name's branch, unless that has been exported already.
        closing: Setting it ends an export.
    """

    def __init__(self, name: HubName, pin: str | None, closing: threading.Event) -> None:
        self._repository, self._closing = name.repository, closing
        self._file = f"{name.stem}.onnx"
        self._revision = name.revision or "main"
        if not self._path.exists():
            self._revision = pin or self._revision
            self._revision = self._exported_branch() or self._revision

    def model(self) -> Path:
        """The ONNX file. A new one's text tower is exported too, while there is a network."""
        if self._path.exists():
            return self._path
        from .hub_export import export

        repository = Repository(self._repository, self._revision)
        path = self._cached(self._file, lambda: export(repository, self._check_open))
        # Unless another process has made it meanwhile, the download has named the commit.
        if repository.revision != self._revision:
            self._origin(lambda: repository.source)
        self.try_text_tower()
        return path

    def try_text_tower(self) -> Path | None:
        """A failure is only logged, since the model serves for pictures without it."""
        try:
            return self.text_tower()
        except ModelError as error:
            self._check_open()
            log.warning("%s can take pictures, but no words: %s", self._repository, error)
            return None

    def text_tower(self) -> Path | None:
        """From the same commit as the image tower. None if the model has none."""
        if (path := text_tower_beside(self._path)).exists():
            return path
        from .exporters.base import read_json
        from .exporters.transformers_config import has_text_tower
        from .hub_export import export_text

        repository = Repository(self._repository, self.source().partition("@")[2])
        # A copy, so that the answer outlasts Hugging Face's own cache.
        config = self._cached(_CONFIG, lambda: repository.download("config.json").read_bytes())
        if not has_text_tower(read_json(config)):
            return None
        return self._cached(path.name, lambda: export_text(repository, self._check_open))

    def source(self) -> str:
        """As `org/repo@commit`."""
        if re.fullmatch("[0-9a-f]{40}", self._revision):
            return f"{self._repository}@{self._revision}"
        path = self._path if self._path.exists() else self.model()

        def from_metadata() -> str:
            from ..engines.network import Network
            from .exporters import EXPORT_KEY

            return str(msgspec.json.decode(Network.load(path).metadata[EXPORT_KEY])["source"])

        return self._origin(from_metadata)

    @property
    def _key(self) -> object:
        return "export", self._repository, self._revision, _RECIPE

    @property
    def _path(self) -> Path:
        return cache_path("models", self._file, self._key)

    def _cached(self, name: str, make: Callable[[], bytes]) -> Path:
        return cached_file("models", name, self._key, make, self._check_open)

    def _origin(self, source: Callable[[], str]) -> str:
        path = self._cached(_ORIGIN, lambda: f"{source()}\n{self._revision}".encode())
        return path.read_text("utf-8").partition("\n")[0]

    def _exported_branch(self) -> str | None:
        """A branch whose export is in the cache, and was made from this commit."""
        for path in sorted(cache_folder("models").glob(f"*/{_ORIGIN}")):
            with suppress(OSError):
                source, _, branch = path.read_text("utf-8").partition("\n")
                is_same = source == f"{self._repository}@{self._revision}"
                if is_same and path.with_name(self._file).exists():
                    return branch
        return None

    def _check_open(self) -> None:
        if self._closing.is_set():
            raise ModelError("its export was ended, since the pipeline is closing")
