"""Reads a YOLO data set: its data.yaml, and a text file of labels for each image."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta

from ...errors import SettingsError
from .dataset import (
    VALIDATION_SPLITS,
    Dataset,
    Label,
    LabelledImage,
    listed,
    read_bytes,
    read_lines,
    stills_in,
    written_path,
)

_SPLITS = "train", *VALIDATION_SPLITS, "test"
_NULLS = "", "null", "~", "None"
# Boxes and keypoints may reach past the image's edge, but not as far as pixels would.
_LOWEST, _HIGHEST = -0.5, 1.5


class _Config(msgspec.Struct):
    """What is read of a data.yaml, besides its splits. Its `download` is never run."""

    names: list[str] | dict[int, str]
    nc: int | None = None
    path: str = ""
    kpt_shape: tuple[Annotated[int, Meta(ge=1)], Literal[2, 3]] | None = None


def read_yolo(path: Path, folder: Path | None, split: str | None) -> Dataset:
    try:
        # This loader makes only text, lists and dicts, so a class named no or 007 stays that.
        values = msgspec.convert(yaml.load(read_bytes(path), yaml.BaseLoader), dict[str, Any])
        # CVAT names the splits Train, Validation and Test.
        values = {key.lower(): value for key, value in values.items() if value not in _NULLS}
        config = msgspec.convert(values, _Config, strict=False)
        split = split or next((name for name in VALIDATION_SPLITS if name in values), "val")
        entries = msgspec.convert(values.get(split.lower(), []), str | list[str])
    except msgspec.ValidationError as error:
        raise SettingsError(f"{path} is not a YOLO data.yaml: {error}") from None
    except yaml.reader.ReaderError:
        raise SettingsError(f"{path} is not text in UTF-8: save it as that") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid YAML: {error}") from None
    names = config.names if isinstance(config.names, dict) else dict(enumerate(config.names))
    if config.nc not in (None, len(names)):
        raise SettingsError(f"{path}: nc is {config.nc}, but it has {len(names)} names")
    if not entries:
        others = listed(name for name in _SPLITS if name in values) or "none"
        raise SettingsError(f"{path} has no split {split!r}. For --split it has: {others}.")
    files: dict[Path, Path] = {}
    for entry in [entries] if isinstance(entries, str) else entries:
        for image, file in _label_files(_locate(entry, config.path, path, folder), folder).items():
            # With --images, every entry lists all of them.
            if image not in files or os.path.lexists(file):
                files[image] = file
    dataset, unlabelled = Dataset([], list(dict.fromkeys(names.values()))), []
    for image, file in files.items():
        is_labelled = os.path.lexists(file)
        labels = _read_labels(file, names, config.kpt_shape) if is_labelled else []
        dataset.images.append(LabelledImage(image, labels, is_normalized=True))
        unlabelled += [image.name] * (not is_labelled)
    if unlabelled:
        dataset.notes.append(
            f"{len(unlabelled):,} image(s) have no label file, and count as background: "
            f"{listed(unlabelled)}"
        )
    return dataset


def _locate(entry: str, root: str, file: Path, images: Path | None) -> Path:
    """A split's folder or list. `path` is often that of the machine on which it was trained."""
    given, base = written_path(entry), written_path(root)
    # Ultralytics reads a relative `path` from its folder of data sets, by default ./datasets.
    parents = file.parent, file.parent / "datasets", file.parent.parent, Path(), Path("datasets")
    roots = [parent / base for parent in parents if root]
    # Roboflow writes ../valid/images for a folder that lies beside the file.
    inside = Path(*(part for part in given.parts if part != ".."))
    places = [root / name for root in (*roots, file.parent) for name in (given, inside)]
    places = [Path(os.path.abspath(place)) for place in places]  # noqa: PTH100
    for place in places:
        if os.path.exists(place) or (images and os.path.isdir(_in_labels(place))):  # noqa: PTH110
            return place
    if images:
        return images
    raise SettingsError(
        f"{file}: there is no {places[0]}. Correct its `path`, or give --images DIR. "
        "Nothing is downloaded."
    )


def _in_labels(path: Path) -> Path:
    """With the last folder named images replaced by labels."""
    above, found, below = f"{path}/".rpartition("/images/")
    return Path(f"{above}/labels/{below}") if found else path


def _label_files(split: Path, given: Path | None) -> dict[Path, Path]:
    """Where each image's labels would be. An image that has labels is listed even if it is gone."""
    if is_list := os.path.isfile(split):
        lines = [written_path(line) for line in read_lines(split) if line.strip()]
        # Darknet's and CVAT's lists start with data/, for the folder that they lie in.
        spellings = [
            [split.parent / line for line in lines],
            [split.parent.parent / line for line in lines],
            [split.parent.joinpath(*line.parts[1:]) for line in lines],
        ]
        own = max(spellings, key=lambda paths: sum(os.path.isdir(one.parent) for one in paths))
        moved = given and len({path.name for path in own}) == len(set(own))
        images = [given / path.name for path in own] if given and moved else own
    else:
        images = stills_in(given or split)[0]
        own = [split / path.relative_to(given or split) for path in images]
    if not images:
        raise SettingsError(f"{given or split} has no images")
    rules: list[Callable[[Path], Path]] = [_in_labels, Path]
    for paths in own, images:
        for rule in rules:
            files = [rule(path.parent) / f"{path.stem}.txt" for path in paths]
            if any(map(os.path.lexists, files)):
                pairs = dict(zip(images, files, strict=True))
                if is_list or paths != own:
                    return pairs
                return pairs | _without_images(rule(split), set(files), given or split)
    example = _in_labels(own[0].parent) / f"{own[0].stem}.txt"
    raise SettingsError(f"none of the images of {split} has a label file, such as {example}")


def _without_images(labels: Path, used: set[Path], images: Path) -> dict[Path, Path]:
    return {
        images / file.relative_to(labels).with_suffix(".*"): file
        for file in sorted(set(labels.rglob("*.txt")) - used)
        # Labelling tools leave these among the labels.
        if file.stem.lower() not in ("classes", "labels", "readme", *_SPLITS)
        and not any(part.startswith(".") for part in file.relative_to(labels).parts)
    }


def _read_labels(
    file: Path, names: Mapping[int, str], keypoint_shape: tuple[int, int] | None
) -> list[Label]:
    # A repeated row counts once, as in training.
    labels: dict[tuple[float, ...], Label] = {}
    for number, line in enumerate(read_lines(file), 1):
        try:
            if row := tuple(map(_number, line.partition("#")[0].split())):
                labels[row] = _label(row, names, keypoint_shape)
        except ValueError as error:
            raise SettingsError(f"{file}:{number}: {error}") from None
    return list(labels.values())


def _number(word: str) -> float:
    try:
        if math.isfinite(number := float(word)):
            return number
    except ValueError:
        pass
    raise ValueError(f"{word[:40]!r} is not a number. A row is like: 0 0.5 0.5 0.25 0.25")


def _label(
    row: tuple[float, ...], names: Mapping[int, str], keypoint_shape: tuple[int, int] | None
) -> Label:
    """One number to spare at the end of a row is a confidence, which is not used."""
    if not row[0].is_integer() or int(row[0]) not in names:
        raise ValueError(
            f"the class {row[0]:g} is not among the {len(names)} names of the data set"
        )
    label, values = Label(names[int(row[0])]), row[1:]
    count, depth = keypoint_shape or (0, 2)
    if len(values) in (4, 5, 4 + count * depth, 5 + count * depth):
        x, y, width, height = coordinates = values[:4]
        if min(width, height) < 0:
            raise ValueError("a box's width and height cannot be negative")
        label.points = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        points = [values[4 + k * depth :][:depth] for k in range(count if len(values) > 5 else 0)]
        # Without visibilities, a point that is not labelled is at 0, 0 or below.
        points = [p if depth == 3 else (*p, 2.0 * (min(p) >= 0 and any(p))) for p in points]
        label.keypoints = tuple(value for point in points for value in point)
        coordinates += tuple(value for point in points if point[2] > 0 for value in point[:2])
    elif keypoint_shape or len(values) < 4:
        raise ValueError(f"a row needs {5 + count * depth} numbers, and this has {len(row)}")
    else:
        label.points = coordinates = values[: len(values) // 2 * 2]
        label.mask = [label.points]
    if not _LOWEST <= min(coordinates) <= max(coordinates) <= _HIGHEST:
        raise ValueError(
            f"{max(coordinates, key=abs):g} is not a fraction of the image, from 0 to 1"
            + ". If the rows have keypoints, the data set needs kpt_shape." * bool(label.mask)
        )
    return label
