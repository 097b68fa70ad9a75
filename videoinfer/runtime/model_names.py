"""Distinct names for models whose files have the same stem."""

import os
from collections import defaultdict
from collections.abc import Collection
from itertools import count
from pathlib import Path, PurePath

from ..models.hub import model_stem
from ..models.loaded import errors_naming
from ..models.settings import ModelSpec, sidecar_settings


class ModelNames:
    """Gives a model that nobody has named its file's stem, after its folder if the stem is shared.

    Attributes:
        by_file: The names given so far, which files keep for as long as they are free.
    """

    def __init__(self) -> None:
        self.by_file: dict[str, str] = {}

    def choose(
        self, specs: Collection[ModelSpec], running: Collection[ModelSpec]
    ) -> dict[ModelSpec, str]:
        """For those of `specs` that cannot have their stems. `running` models keep their names."""
        own = {spec: _own_name(spec) for spec in (*running, *specs)}
        files = {spec: _file(spec) for spec, name in own.items() if not name}
        taken = {name for spec, name in own.items() if name and _file(spec) not in files.values()}
        alike = defaultdict[str, list[str]](list)
        for file in dict.fromkeys(files.values()):
            alike[model_stem(file)].append(file)
        fixed = {files[spec] for spec in running if spec in files}
        for stem, group in alike.items():
            for file in sorted(group, key=lambda f: (f not in fixed, f not in self.by_file, f)):
                name = self.by_file.get(file) or (stem if len(group) == 1 else None)
                if file not in fixed and (not name or name in taken):
                    wanted = f"{_folder_apart(file, group)}-{stem}"
                    names = (f"{wanted}~{n}" if n > 1 else wanted for n in count(1))
                    name = next(name for name in names if name not in taken and name not in alike)
                assert name
                if self.by_file.get(file) != name:
                    self.by_file = {f: n for f, n in self.by_file.items() if n != name}
                    self.by_file[file] = name
                taken.add(name)
        chosen = {spec: self.by_file[files[spec]] for spec in specs if spec in files}
        return {spec: name for spec, name in chosen.items() if name != model_stem(spec.file)}


def _file(spec: ModelSpec) -> str:
    return spec.file if spec.file.startswith("hf:") else os.path.abspath(spec.file)  # noqa: PTH100


def _own_name(spec: ModelSpec) -> str | None:
    with errors_naming(spec.file):
        # This refuses a name on the hub that is wrongly written.
        model_stem(spec.file)
        return spec.settings.name or sidecar_settings(Path(spec.file)).name


def _folder_apart(file: str, group: list[str]) -> str:
    """The nearest folder that not all of them have there: `train2` for `train2/weights/`."""
    paths = [PurePath(other.removeprefix("hf:")).parts[-2::-1] for other in group]
    folders = paths[group.index(file)]
    for depth, folder in enumerate(folders):
        if any(other[depth : depth + 1] != (folder,) for other in paths):
            return folder.strip("/")
    return folders[0].strip("/") if folders else ""
