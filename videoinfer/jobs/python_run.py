"""`run`: sources and a model or a graph in, a generator of results out."""

import os
import pickle
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from inspect import signature
from itertools import chain, islice
from numbers import Integral
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import PIL.Image

from ..config import RunConfig
from ..errors import SettingsError, SourceError
from ..frames import Image
from ..graph.builder import Graph, frames_graph, one_model_graph, with_outputs
from ..media.decode.file_headers import HeaderProcess
from ..media.decode.given_image import GivenImage
from ..models import settings
from ..models.hub import DEFAULT_MODEL
from ..runtime.core import PipelineCore, open_configured_device
from ..runtime.file_source import FileSource
from ..runtime.pipeline import GivenGraph, Pipeline, as_graph
from ..runtime.result_iterator import ResultIterator, Steps
from ..sources.discovery import checked_params, find_sources
from ..sources.joining import arrange
from ..sources.spec import Location, Params, SourceSpec
from ..util import hints
from ..util.local_cameras import refuse_absent_cameras
from ..util.options import check_names
from ..util.teardown import PLUGIN_PREFIX
from .cluster.job import ClusterProgress, results_from
from .cluster.launchers import ProcessLauncher
from .cluster.sizing import devices_meant

_LOCATIONS = str, os.PathLike, Integral


def run(
    source: Location | int | GivenImage | Iterable[Any],
    model: settings.ModelSpec | Location | None = DEFAULT_MODEL,
    *,
    graph: GivenGraph | None = None,
    params: Params | None = None,
    every: int = 1,
    confidence: float | None = None,
    labels: Iterable[str] | None = None,
    track: bool = False,
    images: bool = False,
    out: Location | None = None,
    video: Location | bool | None = None,
    pixelate: str | Iterable[str] | None = None,
    index: Location | bool | None = None,
    workers: int | None = None,
    progress: bool = False,
    **options: Any,
) -> ResultIterator:
    """Run a model or a graph over sources, yielding results in order within each source.

    It gives a generator, which also serves `async for`, `with` and `async with`. Work starts with
    the iteration, and stops when the generator ends, is closed or is dropped. A file that cannot be
    read is logged and the others go on.

    Args:
        source: A video or image file, a folder (searched recursively), a URL, a local camera's
            number, or a list of these. Or else one image, or frames as for `Pipeline.add_frames`.
        model: A model's file or name, or `vi.model(...)` for further settings. With None
            and `images`, frames are only decoded.
        graph: As for `Pipeline`, in place of `model`, `every`, `confidence`, `labels` and `track`.
        params: What the graph sees as `stream.params`, for every source.
        every: Process the frames whose number is a multiple of this.
        confidence: Keep the objects that score above this.
        labels: Keep only these classes.
        track: Give objects ids that last from frame to frame.
        images: As for `Pipeline`.
        out: The folder for videos, crops, clips and the index. Records go only to your loop.
        video: Give each source an annotated video: in this folder, or with True in `out`.
        pixelate: The labels that are covered in those videos.
        index: Index each track for `search`: in this folder, or with True in `out`. With `model`,
            it implies `track`.
        workers: Run in so many other processes, which are replaced if they die. Each has a copy of
            the graph. Not with `images` or your own frames.
        progress: Show a progress bar, on standard error or in the notebook.
        **options: Those of `Pipeline`, such as `device`, `fps`, `clock` and `join`.

    Raises:
        SourceError: If there is no source, or none could be read.
    """

    def steps() -> Steps:
        _check_options(options)
        folder, has_outputs = _folder(out, video, index), bool(video or index or pixelate)
        if pixelate is not None and not (video or out):
            raise SettingsError(
                "pixelate covers labels in a video, so give its folder as video=DIR"
            )
        if graph is None:
            if model is None and not images:
                raise SettingsError("model=None only decodes frames, so it goes with images=True")
            if out and not has_outputs:
                raise SettingsError(
                    "out takes files, so add video=True or index=True. Records go only to your "
                    "loop: to store them, use the command `videoinfer run SOURCE --out DIR`"
                )
            chosen = _model_graph(model, every, confidence, labels, track or bool(index))
        else:
            # By identity, so that the default model's name, when it is typed, clashes too.
            _refuse_beside_graph(
                model=model is not DEFAULT_MODEL and model is not None,
                every=every != 1,
                confidence=confidence is not None,
                labels=labels is not None,
                track=track,
            )
            chosen = as_graph(graph)
        covered = pixelate if pixelate is None or isinstance(pixelate, str) else list(pixelate)
        whole = partial(
            with_outputs, chosen, video=bool(video), index=bool(index), pixelate=covered
        )
        given = options | {"out": folder, "images": images}
        yield from _run_graph(whole, source, params, workers, progress, given)

    return ResultIterator(steps())


def _check_options(options: Iterable[str]) -> None:
    known = [*signature(run).parameters, *signature(Pipeline).parameters]
    hints.refuse_options(options, hints.RUN_OPTIONS)
    for name in options:
        if name not in known and name in settings.Settings.__struct_fields__:
            raise SettingsError(f"{name} is a model's setting: give vi.model(file, {name}=...)")
    check_names(options, [name for name in dict.fromkeys(known) if name != "options"], "run: ")


def _folder(*given: Location | bool | None) -> Path | None:
    """From `out`, `video` and `index`."""
    folders = {Path(own).absolute() for own in given if own and own is not True}
    if len(folders) > 1:
        raise SettingsError("out, video and index go into one folder, so give each the same")
    if not folders and any(given):
        raise SettingsError('give the folder to write to, as in video="results" or out="results"')
    return next(iter(folders), None)


def _model_graph(
    model: settings.ModelSpec | Location | None,
    every: int,
    confidence: float | None,
    labels: Iterable[str] | None,
    track: bool,
) -> Graph:
    if isinstance(model, Graph) or callable(model) or str(model).lower().endswith(".lua"):
        raise SettingsError("a graph or a Lua script is given as graph=, and not as the model")
    if model is not None:
        spec = settings.model(model, confidence=confidence, labels=labels)
        return one_model_graph(spec, every=every, track=track)
    if track or confidence is not None or labels is not None:
        raise SettingsError("track, index, confidence and labels need a model")
    return frames_graph(every=every)


def _refuse_beside_graph(**is_given: bool) -> None:
    if clashes := [name for name, own in is_given.items() if own]:
        raise SettingsError(f"{', '.join(clashes)} cannot go with graph=: say it in the graph")


def _locations_or_frames(source: Any) -> tuple[Iterable[Any], bool]:
    """Its items, and whether they are frames. To tell, the first is taken and put back."""
    # Bytes of any kind are one image, though their items would pass for cameras' numbers.
    is_bytes = isinstance(source, bytes | bytearray | memoryview)
    if isinstance(source, np.ndarray) and source.ndim == 1:
        is_bytes = source.dtype == np.uint8
    is_image = isinstance(source, Image | PIL.Image.Image)
    if is_bytes or is_image or getattr(source, "ndim", None) in (2, 3):
        return [source], True
    if isinstance(source, _LOCATIONS):
        return [source], False
    if not isinstance(source, Iterable):
        raise SettingsError(
            "a source is a path, a URL, a camera's number, an image, or a list or generator of "
            f"those, not {type(source).__name__}"
        )
    items = iter(source)
    first = list(islice(items, 1))
    return chain(first, items), any(not isinstance(item, _LOCATIONS) for item in first)


def _run_graph(
    make_graph: Callable[[], Graph],
    source: Any,
    params: Params | None,
    workers: int | None,
    shows_progress: bool,
    options: dict[str, Any],
) -> Steps:
    """`options` are those of `Pipeline`."""
    graph, config = make_graph(), RunConfig(workers=workers, **options)
    sources = list[SourceSpec]()
    items, are_frames = _locations_or_frames(source)
    if workers and (config.images or are_frames):
        what = "images" if config.images else "a source of your own frames"
        raise SettingsError(f"frames stay in the process that has them, so {what} takes no workers")
    if not are_frames:
        own, found = checked_params(params or {}), find_sources(items, out=config.out)
        refuse_absent_cameras(one.location for one in found.sources)
        with HeaderProcess() as headers:
            sources = [replace(one, params=own) for one in arrange(found, config, headers)]
    files = sum(not one.is_live for one in sources)

    def bar(count: Callable[[], tuple[float, int]]) -> AbstractContextManager[None]:
        if not shows_progress:
            return nullcontext()
        from rich.console import Console

        from ..util.progress_bar import progress_bar

        def progress() -> tuple[float | None, int]:
            files_done, frames = count()
            return min(files_done / files, 1) if files else None, frames

        return progress_bar(progress, Console(stderr=True), transient=False)

    if workers is None:
        with Pipeline(graph, **options) as pipeline:
            if are_frames:
                pipeline.add_frames(items, params=params)
            else:
                pipeline._add(sources)
            with bar(partial(_count, pipeline._core)):
                yield from pipeline._steps()
            stats = pipeline._core.summary().sources
    else:
        devices = devices_meant(config.device, open_configured_device(config))
        launcher = ProcessLauncher(devices, min(workers, len(sources)))
        cluster = ClusterProgress({})
        with bar(lambda: (cluster.files_done, cluster.processed)):
            yield from results_from(launcher, _sendable(make_graph), config, sources, cluster)
        stats = cluster.stats
    if all(own.status == "failed" for own in stats.values()):
        raise SourceError(f"no source could be read. {next(iter(stats.values())).message}")


def _count(core: PipelineCore) -> tuple[float, int]:
    """How many files are done, with the shares of those under way, and how many frames."""
    sources = list(core.sources.values())
    # A file that a stop has cut short counts as whole by its own account.
    counted = (source for source in sources if source.finished or not core.interrupted)
    done = sum(source.share_done for source in counted if isinstance(source, FileSource))
    return done, sum(source.processed for source in sources)


def _sendable(make_graph: Callable[[], Graph]) -> Callable[[], Graph]:
    """Pickled once, so that a worker which replaces another gets the graph as it was."""
    for name, module in list(sys.modules.items()):
        # A plugin's file has no name by which a worker could import it.
        if name.startswith(PLUGIN_PREFIX):
            cloudpickle.register_pickle_by_value(module)
    try:
        pickled = cloudpickle.dumps(make_graph)
    except (pickle.PicklingError, TypeError) as error:
        raise SettingsError(f"each worker needs a copy of the graph, but {error}") from error
    return lambda: pickle.loads(pickled)()
