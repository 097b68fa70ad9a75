"""A labelled data set in the one form that is scored, and what its readers share."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from ...errors import SettingsError
from ...sources.discovery import Omissions, find_sources, is_still
from ...sources.names import printable

MAX_FILE_BYTES = 2**30
# Where no split is given, the first of these that a data set has is scored.
VALIDATION_SPLITS = "val", "valid", "validation"
_MAX_LISTED = 12
# Pascal VOC's names for COCO's classes. Darknet and many exports of models for COCO use them too.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
_Side = Annotated[int, Meta(ge=1, le=2**15)]


class Rle(msgspec.Struct):
    """A mask in COCO's run-length form, compressed or not. `size` is its height and width."""

    size: tuple[_Side, _Side]
    counts: str | list[Annotated[int, Meta(ge=0)]]


@dataclass(slots=True)
class Label:
    """One labelled object, or the class of a whole image.

    Attributes:
        points: The x and y, in turn, of points that its box encloses.
        mask: It may be polygons, each in the form of `points`.
        keypoints: The x, y and visibility of each, in turn.
        is_crowd: A region in which a detection is neither right nor wrong.
    """

    name: str
    points: Sequence[float] = ()
    mask: Rle | Sequence[Sequence[float]] = ()
    keypoints: Sequence[float] = ()
    area: float | None = None
    is_crowd: bool = False


@dataclass(slots=True)
class LabelledImage:
    """An image's file and its labels.

    Attributes:
        size: The width and height that the labels were drawn at, if the data set says.
        is_normalized: Whether their coordinates are fractions of the upright image.
    """

    path: Path
    labels: list[Label]
    size: tuple[int, int] | None = None
    is_normalized: bool = False


@dataclass
class Dataset:
    """The images to score, of which some may be missing.

    Attributes:
        names: Of all its classes, even those without a label.
        has_objects: False if each image has one class, and no boxes.
        notes: What the user should know of how it was read.
    """

    images: list[LabelledImage]
    names: list[str]
    has_objects: bool = True
    notes: list[str] = field(default_factory=list)

    def labels(self) -> Iterable[Label]:
        return (label for image in self.images for label in image.labels)

    def match(self, model_names: Sequence[str]) -> dict[str, str]:
        """The model's name for each class that it has."""
        matches = _by_name(self.names, model_names)
        wordnet_ids = sorted(name for name in self.names if re.fullmatch(r"n\d{8}", name))
        if not matches and len(wordnet_ids) == 1000 and len(model_names) in (1000, 1001):
            # TensorFlow's models have a background class before them.
            matches = dict(zip(wordnet_ids, model_names[-1000:], strict=True))
            self.notes.append("ImageNet's ids were matched with the model's classes by their order")
        labelled = Counter(label.name for label in self.labels() if not label.is_crowd)
        if not labelled:
            raise SettingsError(
                "the data set has no labels to score. Crowds (iscrowd) do not count."
            )
        if not matches.keys() & labelled.keys():
            raise SettingsError(
                f"no labelled class has the name of one of the model's. The labels have "
                f"{listed(labelled)}. The model has {listed(model_names)}. Rename them in the "
                "data set, or set `names` in the model's settings file."
            )
        for own, count in Counter(matches.get(name) for name in labelled).items():
            if own and count > 1:
                merged = listed(name for name in labelled if matches.get(name) == own)
                self.notes.append(f"The labels of {merged} are scored as one class, {own}")
        return matches


def _by_name(names: Sequence[str], model_names: Sequence[str]) -> dict[str, str]:
    """A name that is spelled the same wins over one that is only alike."""
    # ImageNet's names list synonyms, as in "tench, Tinca tinca". The first serves if it is unique.
    firsts = {name: _key(name.partition(",")[0]) for name in model_names}
    counts = Counter(firsts.values())
    alike = {first: name for name, first in firsts.items() if counts[first] == 1}
    alike |= {_key(name): name for name in reversed(model_names)}
    found = {name: name if name in firsts else alike.get(_key(name)) for name in names}
    return {name: own for name, own in found.items() if own is not None}


def _key(name: str) -> str:
    # A hyphen at either end is a sign, as in A- or -1.
    key = unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".")
    key = re.sub(r"[\s_]|(?<=\w)-(?=\w)", "", key)
    return _SYNONYMS.get(key, key)


def listed(names: Iterable[str]) -> str:
    shown = [name or '""' for name in names]
    more = len(shown) - _MAX_LISTED
    return ", ".join(shown[:_MAX_LISTED]) + f" and {more:,} more" * (more > 0)


def read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise SettingsError(f"there is no file {path}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SettingsError(f"{path} is over 1 GiB, the limit for a file of labels")
        return path.read_bytes()
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from error


def read_lines(path: Path) -> list[str]:
    try:
        return read_bytes(path).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not text in UTF-8: save it as that") from None


def written_path(text: str) -> Path:
    """A path from a file that may have been made on Windows."""
    return Path(text.strip().replace("\\", "/"))


def stills_in(folder: Path) -> tuple[list[Path], Omissions]:
    """The images at any depth, as `run` finds them, and what else is there."""
    found, stills = find_sources([folder]), []
    for source in found.sources:
        if is_still(source.first_file):
            stills.append(source.first_file)
        else:
            found.passed_over.add("video", source.name)
    return stills, found.passed_over


def read_class_folders(root: Path, split: str | None) -> Dataset:
    """Each folder is a class. The root may have `train` and `val` above those."""
    splits, folders = [*VALIDATION_SPLITS, "test"], {path.name for path in root.glob("[!._]*/")}
    # By themselves, "train" and "valid" may be classes.
    if not split and ("train" in folders or folders <= set(splits)):
        split = next((name for name in splits if name in folders), None)
    if split and not os.path.isdir(root := root / split):
        raise SettingsError(f"{root.parent} has no folder {split}")
    stills, passed_over = stills_in(root)
    images = []
    for path in stills:
        if above := path.relative_to(root).parts[:-1]:
            images.append(LabelledImage(path, [Label(printable(above[0]))]))
        else:
            passed_over.add("in no class's folder", path.name)
    if not images:
        raise SettingsError(
            f"{root} has no folders of images. Give a COCO .json, a YOLO data.yaml, or a folder "
            "with a folder for each class."
        )
    names = list(dict.fromkeys(image.labels[0].name for image in images))
    return Dataset(images, names, has_objects=False, notes=[passed_over.line()] * bool(passed_over))
