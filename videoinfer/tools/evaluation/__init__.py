"""Scores a model on a labelled data set, whose images go through the pipeline as a run's do."""

import os
from collections import Counter
from pathlib import Path

from ...config import RunConfig
from ...errors import SettingsError, SourceError
from ...graph.builder import one_model_graph
from ...models import settings
from ...models.loaded import LoadedModel
from ...results import Result
from ...runtime.core import PipelineCore
from ...sinks.base import OnEnd, SinkSource
from ...sources.spec import SourceSpec
from .classification import ClassificationScores
from .coco import read_coco
from .dataset import Dataset, read_class_folders
from .detection import DetectionScores
from .scoring import Figures
from .yolo import read_yolo

_FORMAT = 1


def read_dataset(path: Path, images: Path | None = None, split: str | None = None) -> Dataset:
    """From COCO JSON, a YOLO data.yaml or a folder of class folders."""
    if images and not os.path.isdir(images := images.resolve()):
        raise SettingsError(f"--images: there is no folder {images}")
    if os.path.isdir(path):
        if images:
            raise SettingsError("--images cannot go with a folder of classes, which has its own")
        return read_class_folders(path.resolve(), split)
    # A file that is a link, as in a cache of data sets, has its images beside the link.
    path = path.parent.resolve() / path.name
    if path.suffix.lower() in (".yaml", ".yml"):
        return read_yolo(path, images, split)
    if path.suffix.lower() != ".json":
        raise SettingsError(
            f"{path} is not a COCO .json, a YOLO data.yaml or a folder with a folder for each class"
        )
    if split:
        raise SettingsError("--split cannot go with COCO JSON: give that split's own file")
    return read_coco(path, images)


class Evaluation:
    """One pass of a model over a data set. Making it loads the model, and it must be closed.

    Args:
        confidence: What is scored is above this, in place of training's.
    """

    def __init__(
        self, spec: settings.ModelSpec, data: Dataset, config: RunConfig, confidence: float | None
    ) -> None:
        self._data, self._scored, self._skipped = data, 0, dict[str, str]()
        self._core = PipelineCore(one_model_graph(spec, every=1, track=False), config)
        try:
            # As a plain run loads it, for its task and defaults. The second load shares its engine.
            plain = self._core.store.load([spec])[spec]
            self._names = plain.settings.labels or plain.task.names
            kind = _scores_for(plain, data)
            self._matches = data.match(self._names)
            self._scores = kind(plain, data, self._matches, confidence)
            spec = settings.model(spec, **self._scores.settings)
            self._core.reconfigure(one_model_graph(spec, every=1, track=False))
            self._model = self._core.models[spec]
            if nms := getattr(self._model.task, "nms", None):
                # At so low a confidence many images reach max_objects, as they do in training.
                nms.warns_of_limit = False
        except BaseException:
            self.close()
            raise

    def progress(self) -> tuple[float, int]:
        return (self._scored + len(self._skipped)) / len(self._scores.images), self._scored

    def run(self) -> Figures:
        """The report, in the form of --json."""
        sources, numbers, results = [], dict[str, int](), dict[str, Result]()
        for number, image in enumerate(self._scores.images):
            name = _valid(str(image.path))
            name += f" ({number})" * (name in numbers)
            numbers[name] = number
            if os.path.isfile(image.path):
                sources.append(SourceSpec(name, image.path))
            else:
                self._skipped[name] = "there is no such file"

        def finish(source: SinkSource) -> None:
            # Only its end tells whether a picture was damaged.
            stats, result = source.stats(), results.pop(source.name, None)
            if stats.status == "ok" and result:
                self._scores.add(numbers[source.name], result)
                self._scored += 1
            else:
                reason = stats.message or "it has no picture"
                self._skipped[source.name] = reason.removeprefix(f"{source.name}: ")

        self._core.add(sources)
        for result in self._core.consume([OnEnd(finish)], yields=True):
            results.setdefault(result.source, result)
        if not self._scored:
            path, reason = min(self._skipped.items())
            raise SourceError(f"none of the images can be read. {path}: {reason}")
        return self._report()

    def _report(self) -> Figures:
        model, matched = self._model, set(self._matches.values())
        labelled = Counter(label.name for label in self._data.labels())
        return {
            "format": _FORMAT,
            "model": model.name,
            "task": model.settings.task,
            "device": model.device.name,
            "engine": model.engine.name,
            "folder": _valid(os.path.commonpath([one.path.parent for one in self._data.images])),
            "images": self._scored,
            **self._scores.figures(model),
            "only_in_data": {k: n for k, n in labelled.items() if k not in self._matches},
            "only_in_model": [name for name in dict.fromkeys(self._names) if name not in matched],
            "skipped": dict(sorted(self._skipped.items())),
            "notes": list(map(_valid, self._data.notes + self._scores.notes)),
        }

    def close(self) -> None:
        self._core.close()


def _valid(text: str) -> str:
    """Text that JSON can hold. It may come from a file's name, or from labels in any language."""
    return text.encode(errors="backslashreplace").decode()


def _scores_for(model: LoadedModel, data: Dataset) -> type[DetectionScores | ClassificationScores]:
    if model.settings.task == "classify":
        if data.has_objects:
            raise SettingsError(
                f"{model.name} is a classifier, so --data must be a folder of class folders"
            )
        return ClassificationScores
    if not hasattr(model.task, "nms") or model.settings.task == "raw":
        task = "top-down pose" if model.settings.task == "pose" else model.settings.task
        raise SettingsError(
            f"{model.name} has the task {task}, which cannot be scored. Those that can are "
            "detect, segment, one-stage pose, obb and classify."
        )
    if not data.has_objects:
        raise SettingsError(
            f"{model.name} finds objects, so --data must be a COCO .json or a YOLO data.yaml"
        )
    return DetectionScores
