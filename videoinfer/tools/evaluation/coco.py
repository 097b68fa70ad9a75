"""Reads COCO JSON, and finds its images where each labelling tool puts them."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from ...errors import SettingsError
from .dataset import Dataset, Label, LabelledImage, Rle, read_bytes, written_path

_Id = int | str
_Pixels = Annotated[float, Meta(ge=-1e5, le=1e5)]
_T = TypeVar("_T")


class _Image(msgspec.Struct):
    """An entry of `images`."""

    id: _Id
    file_name: str
    width: _Pixels | None = None
    height: _Pixels | None = None


class _Category(msgspec.Struct):
    """An entry of `categories`."""

    id: _Id
    name: str | int


class _Annotation(msgspec.Struct):
    """An entry of `annotations`. Its own id is not read, since tools repeat it or start at 0."""

    image_id: _Id
    category_id: _Id
    bbox: list[_Pixels] | None = None
    segmentation: Rle | list[list[_Pixels] | _Pixels] | None = None
    keypoints: list[_Pixels] | None = None
    area: Annotated[float, Meta(ge=-1e12, le=1e12)] | None = None
    iscrowd: bool | int | None = None


class _File(msgspec.Struct):
    """What is read of a COCO file."""

    images: Annotated[list[_Image], Meta(min_length=1)]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(path: Path, folder: Path | None) -> Dataset:
    content = read_bytes(path)
    try:
        file = msgspec.convert(json.loads(content), _File, strict=False)
    except msgspec.ValidationError as error:
        raise SettingsError(f"{path} is not a COCO file of labels: {error}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not text in UTF-8: save it as that") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid JSON: {error}") from None
    # As pycocotools has them, since their order decides between equal scores.
    file.images.sort(key=lambda entry: (len(str(entry.id)), str(entry.id)))
    names = _by_id(path, "categories", ((entry.id, str(entry.name)) for entry in file.categories))
    places = _locate([written_path(entry.file_name) for entry in file.images], path, folder)
    entries = zip(file.images, places, strict=True)
    images = _by_id(path, "images", ((entry.id, _image(entry, place)) for entry, place in entries))
    for index, entry in enumerate(file.annotations):
        where = f"{path}: annotations[{index}]"
        if (image := images.get(str(entry.image_id))) is None:
            raise SettingsError(f"{where} has the image_id {entry.image_id!r}, which no image has")
        if (name := names.get(str(entry.category_id))) is None:
            raise SettingsError(
                f"{where} has the category_id {entry.category_id!r}, which no category has"
            )
        image.labels.append(_label(entry, name, where))
    boxes = [entry.bbox for entry in file.annotations if entry.bbox]
    if boxes and 0 < max(map(max, boxes)) <= 1:
        raise SettingsError(f"{path}: its boxes are fractions, but COCO's are in pixels")
    return Dataset(list(images.values()), list(dict.fromkeys(names.values())))


def _by_id(path: Path, kind: str, entries: Iterable[tuple[_Id, _T]]) -> dict[str, _T]:
    by_id: dict[str, _T] = {}
    for key, value in entries:
        if by_id.setdefault(str(key), value) != value:
            raise SettingsError(f"{path}: two {kind} have the id {key!r}")
    return by_id


def _image(entry: _Image, path: Path) -> LabelledImage:
    size = round(entry.width or 0), round(entry.height or 0)
    return LabelledImage(path, [], size if min(size) > 0 else None)


def _label(entry: _Annotation, name: str, where: str) -> Label:
    label = Label(name, (), (), entry.keypoints or (), entry.area, bool(entry.iscrowd))
    if isinstance(entry.segmentation, Rle):
        label.mask = entry.segmentation
    elif parts := entry.segmentation:
        # Some tools write a single polygon without the list around it.
        polygons = [part for part in parts if isinstance(part, list)]
        polygons.append([part for part in parts if isinstance(part, float)])
        if any(len(polygon) % 2 for polygon in polygons):
            raise SettingsError(f"{where} has a polygon with an odd count of numbers")
        label.mask = [polygon for polygon in polygons if len(polygon) >= 6]
        label.points = [] if entry.bbox else [value for part in polygons for value in part]
    if entry.bbox and len(entry.bbox) == 4:
        left, top, width, height = entry.bbox
        label.points = left, top, left + width, top + height
    if not label.points and (entry.bbox or not label.mask):
        raise SettingsError(f"{where} needs a bbox of four numbers: left, top, width and height")
    if len(label.keypoints) % 3:
        raise SettingsError(f"{where} needs an x, a y and a visibility for each keypoint")
    return label


def _locate(names: list[Path], file: Path, given: Path | None) -> list[Path]:
    """All below one folder, since other splits may have the same names.

    That is the likeliest folder that has over half of them, or else the one that has the most.
    """
    # A word of its name may be the split's: instances_val2017.json, val_labels.json.
    words = re.findall("[^_.-]+", file.stem)[::-1]
    below = *words, *(f"images/{word}" for word in words), "", "images", "data"
    roots = [given] if given else [file.parent, file.parent.parent]
    folders = [root / name for root in roots for name in (("", *below) if given else below)]
    # Label Studio writes the paths that the files had on its server.
    bare = [Path(name.name) for name in names]
    spellings = [names, bare] if len(set(bare)) == len(set(names)) else [names]
    if given and any(name.is_absolute() for name in names):
        # Joined to any folder, such a name stays what it is.
        common = os.path.commonpath([name.parent for name in names if name.is_absolute()])
        spellings[0] = [name.relative_to(common) if name.is_absolute() else name for name in names]
    best, most = list[Path](), 0
    for spelling in spellings:
        for folder in filter(os.path.isdir, folders):
            places = [_as_stored(folder, name) for name in spelling]
            if (count := sum(map(os.path.isfile, places))) > len(places) / 2:
                return places
            if count > most:
                best, most = places, count
    if not best:
        raise SettingsError(
            f"found none of the images of {file}, such as {names[0]}, "
            + (f"in {given}" if given else "near it. Give their folder with --images DIR.")
        )
    return best


def _as_stored(folder: Path, name: Path) -> Path:
    """macOS may store an accent apart from its letter, and tools may then join them again."""
    text = str(name)
    forms = text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)
    places = dict.fromkeys(folder / form for form in forms)
    return next(filter(os.path.isfile, places), folder / name)
