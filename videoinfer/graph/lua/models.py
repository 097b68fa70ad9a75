"""From a script's `vi.model` table to a model's description."""

from __future__ import annotations

import difflib
from pathlib import Path
from typing import Any

from ...errors import SettingsError
from ...models import hub, settings
from ...util.options import unknown

_OPTIONS = ("file", *settings.Settings.__struct_fields__)


class ModelFinder:
    """Knows what a script's names mean: files beside it, and its plugins' heads."""

    def __init__(self, folder: Path, plugins: dict[str, Any]) -> None:
        self.folder = folder
        self._heads = {name: item for name, item in plugins.items() if isinstance(item, type)}
        # Also lets a source join after the file of a loaded model has gone.
        self._found: dict[str, str] = {}

    def describe(self, options: dict[str, Any]) -> settings.ModelSpec:
        for key in options:
            if key not in _OPTIONS:
                means_file = "file" not in options and difflib.get_close_matches(key, ["file"])
                raise SettingsError(unknown("option", key, ["file"] if means_file else _OPTIONS))
        file = options.pop("file", None)
        if not isinstance(file, str) or not file:
            raise SettingsError('file must name the model, as in { file = "yolov8n.onnx" }')
        if isinstance(head := options.get("head"), str):
            heads = [*self._heads, *settings.HEADS]
            if head not in heads:
                own = ", ".join(self._heads) or "none"
                raise SettingsError(f"{unknown('head', head, heads)} (from plugins: {own})")
            options["head"] = self._heads.get(head, head)
        file = self._locate(file)
        try:
            return settings.model(file, **options)
        except SettingsError as error:
            # The script's line will take the place of the file.
            error.args = (str(error).removeprefix(f"{file}: "),)
            raise

    def _locate(self, file: str) -> str:
        if file == hub.DEFAULT_MODEL or file.startswith("hf:"):
            return file
        if file not in self._found:
            given = self.folder / file
            try:
                # A link keeps its name: the model's own name and its settings file come from it.
                path = given.parent.resolve() / given.name
                if not path.is_file():
                    raise FileNotFoundError(f"no such file: {path}{_nearest_file(path)}")
            except (OSError, ValueError, RuntimeError) as error:
                raise SettingsError(str(error)) from None
            self._found[file] = str(path)
        return self._found[file]


def _nearest_file(path: Path) -> str:
    names = [other.name for other in path.parent.glob("*") if other.is_file()]
    near = difflib.get_close_matches(path.name, [*names, hub.DEFAULT_MODEL], n=1, cutoff=0.75)
    return f"; did you mean {near[0]!r}?" if near else ""
