"""Writes an output folder's results as a data set."""

import math
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import groupby
from pathlib import Path

from PIL import Image

from ...config import ROUNDING_SECONDS
from ...errors import OutputError, SettingsError, SourceError, writing
from ...sinks.output_dir import STATE_FOLDER
from ...sources.discovery import Omissions
from ...sources.names import is_result_file, printable, quoted
from ...util.options import unknown
from ..inventory import FolderSource, Inventory
from .formats import WRITERS, DatasetWriter, MotWriter
from .pictures import SourcePictures
from .records import ClassIds, LabelledFrame, SourceSurvey
from .samples import Sample, SampleNames

_JPEG_QUALITY = 95
_TASKS_WITHOUT_OBJECTS = {"classify", "embed", "semantic", "depth"}
# Moved into place last, so that a data set which has one of them is whole.
_MANIFESTS = "annotations", "data.yaml", "classes.json"


class DatasetExport:
    """One export of a folder. It raises SettingsError, SourceError and OutputError.

    Args:
        sources: The names of those to export, or none for all.
        interval_seconds: Take one frame of each such interval.
        below: Take only frames that have an object with a lower score.

    Attributes:
        frames: How many have been written.
        objects: How many those have.
    """

    def __init__(
        self,
        folder: Path,
        format: str,
        *,
        sources: Collection[str] = (),
        images: bool = False,
        unpixelated: bool = False,
        interval_seconds: float | None = None,
        below: float | None = None,
    ) -> None:
        if format.lower() not in WRITERS:
            raise SettingsError(unknown("format", format, WRITERS))
        if below is not None and not 0 < below <= 1:
            raise SettingsError(f"--below takes a score from 0 to 1, such as 0.5, not {below:g}")
        if unpixelated and not images:
            raise SettingsError("--unpixelated is about pictures, so it needs --images")
        self._writer_class = WRITERS[format.lower()]
        self._interval, self._below = interval_seconds, below
        self._inventory = inventory = Inventory(folder)
        self._models = [model for own in inventory.summaries for model in own.models.values()]
        if self._models and all(own.task in _TASKS_WITHOUT_OBJECTS for own in self._models):
            raise SettingsError(f"{folder} has no boxes, since none of its models finds objects")
        self._sources = inventory.named(sources)
        self._pictures: dict[FolderSource, SourcePictures] = {}
        for source in self._sources:
            if images and source.files:
                with _no_pictures_of(source):
                    self._pictures[source] = SourcePictures(source, unpixelated=unpixelated)
        self.frames = self.objects = 0

    def progress(self) -> tuple[float, int]:
        """The share that is done, and the frames written. Safe from any thread."""
        return min(1, self._inventory.bytes_read / max(1, 2 * self._inventory.size)), self.frames

    def write(self, out: Path) -> None:
        """Whole or not at all, into a folder that is new or empty."""
        inventory = self._inventory
        with _staged(out) as folder, ExitStack() as files:
            surveys = self._survey()
            found = {own for survey in surveys.values() for own in survey.classes}
            classes = ClassIds(found, self._models)
            chosen = [surveys[source] for source in self._sources]
            writer = self._writer_class(folder, classes, chosen, files)
            names = SampleNames(inventory.sources)
            for source in self._sources:
                samples = names.samples(source, surveys[source], self._records(source))
                self._add(source, surveys[source], samples, writer)
            inventory.log_omissions()
            if not self.frames:
                which = f"frame with a score below {self._below}" if self._below else "frame"
                raise SettingsError(f"{inventory.folder} has no {which} to export")
            writer.finish()

    def _records(self, source: FolderSource) -> Iterator[LabelledFrame]:
        return self._inventory.records(source, LabelledFrame)

    def _survey(self) -> dict[FolderSource, SourceSurvey]:
        """Of all the folder's sources, so that class ids do not depend on what is chosen."""
        inventory, surveys = self._inventory, {}
        # The second pass meets the same faults.
        omissions, inventory.omissions = inventory.omissions, Omissions()
        for source in inventory.sources:
            intervals = source.stats.detector_intervals if source.stats else {}
            surveys[source] = SourceSurvey(dict(intervals))
            surveys[source].read(self._records(source))
        inventory.omissions = omissions
        return surveys

    def _add(
        self,
        source: FolderSource,
        survey: SourceSurvey,
        samples: Iterable[Sample],
        writer: DatasetWriter,
    ) -> None:
        omissions = self._inventory.omissions
        if source.has_part:
            omissions.add("Unfinished sources, exported as far as they go", source.name)
        with ExitStack() as stack:
            if pictures := self._pictures.pop(source, None):
                stack.enter_context(closing(pictures)).place_parts(survey)
            for sample in self._chosen(own for own in samples if self._is_known(own, survey)):
                if pictures:
                    with _no_pictures_of(source):
                        rgb = pictures.rgb(sample.record)
                    if rgb is None:
                        omissions.add("Frames past a checkpoint, which are left out", source.name)
                        continue
                    (path := writer.picture_path(sample)).parent.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(rgb).save(path, quality=_JPEG_QUALITY, subsampling=0)
                self.objects += writer.add(sample)
                self.frames += 1

    def _is_known(self, sample: Sample, survey: SourceSurvey) -> bool:
        """False for a frame that may hold objects which nothing has looked for."""
        record = sample.record
        if record.error:
            reason = "Frames that failed, which are left out"
        # A tracker's result includes what it has predicted.
        elif self._writer_class is MotWriter or survey.was_searched(record):
            return True
        else:
            reason = "Frames that a detector may have skipped, which are left out"
        self._inventory.omissions.add(reason, record.source)
        return False

    def _chosen(self, samples: Iterable[Sample]) -> Iterable[Sample]:
        """Of each interval the first, or with `below` the one with the lowest score."""
        below, interval = self._below, self._interval
        if below:
            samples = (sample for sample in samples if _lowest_score(sample) < below)
        if not interval:
            return samples
        groups = groupby(
            samples, lambda own: (own.sequence, (own.record.time + ROUNDING_SECONDS) // interval)
        )
        return (min(group, key=_lowest_score) if below else next(group) for _, group in groups)


def _lowest_score(sample: Sample) -> float:
    scores = (found.score for found in sample.record.objects if not found.predicted)
    return min(scores, default=math.inf)


@contextmanager
def _no_pictures_of(source: FolderSource) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise SourceError(f"there are no pictures of {quoted(source.name)}: {error}.") from error


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A hidden folder in `out`, whose content moves up if all goes well.

    It is not renamed as a whole, since `out` may be a mount point or the working directory.
    """
    real = Path(os.path.realpath(out))
    if is_result_file(real.name) or STATE_FOLDER in real.parts:
        raise OutputError(f"cannot write {out}: that is a name for results. Choose another --out.")
    with writing(out):
        is_new = not os.path.lexists(out)
        if not (is_new or out.is_dir()):
            raise OutputError(f"cannot write {out}: --out takes the name of a folder")
        if not is_new and (other := next(out.iterdir(), None)):
            raise OutputError(
                f"cannot write {out}: it holds {printable(other.name)}, and an export replaces "
                "nothing. Give a new or empty folder."
            )
        out.mkdir(parents=True, exist_ok=True)
    folder = None
    try:
        folder = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=out))
        yield folder
        for path in sorted(folder.iterdir(), key=lambda path: path.name in _MANIFESTS):
            path.rename(out / path.name)
    except SourceError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {out}: {error.strerror or error}") from error
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            if is_new:
                out.rmdir()
