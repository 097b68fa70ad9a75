"""The two ways to start a job: `run`, a generator of results, and `make_job`, for a folder."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

from ..config import RunConfig
from ..errors import SettingsError, SourceError
from ..graph.builder import Graph, frames_graph, nodes_for, one_model_graph, with_outputs
from ..graph.ops.output import options_for
from ..media.decode.file_headers import HeaderProcess
from ..models import settings
from ..models.hub import DEFAULT_MODEL
from ..results import Result
from ..runtime.core import open_configured_device
from ..runtime.pipeline import Pipeline
from ..sinks.video import VideoSink
from ..sources.discovery import find_sources
from ..sources.joining import arrange
from ..sources.spec import Location, SourceSpec
from ..stats import SourceStats
from .cluster.job import DistributedJob, results_from
from .cluster.launchers import ProcessLauncher, RayLauncher
from .cluster.sizing import default_count, devices_meant
from .head_start import HeadStart
from .job import BaseJob, Job


def run(
    source: Location | Iterable[Location],
    *,
    model: settings.ModelSpec | Location | None = DEFAULT_MODEL,
    every: int = 1,
    confidence: float | None = None,
    labels: Iterable[str] | None = None,
    track: bool = False,
    images: bool = False,
    video: str | os.PathLike[str] | None = None,
    pixelate: str | Iterable[str] | None = None,
    index: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    **options: Any,
) -> Generator[Result, None, None]:
    """Run one model over files, folders and cameras, yielding results in order within each source.

    Work starts with the iteration, and stops when the generator ends or is dropped. A file that
    cannot be read is logged and the others go on.

    Args:
        source: A video or image file, a folder (searched recursively), a URL, or a list of these.
        model: A model's file or name, or `vi.model(...)` for further settings. With None
            and `images`, frames are only decoded.
        every: Process the frames whose number is a multiple of this.
        confidence: Keep the objects that score above this.
        labels: Keep only these classes.
        track: Give objects ids that last from frame to frame.
        images: As for `Pipeline`.
        video: A folder, in which each source gets an annotated video.
        pixelate: The labels that are covered in those videos.
        index: A folder, in which each track is indexed for `search`. It implies `track`.
        workers: Run in so many other processes, which are replaced if they die. Not with `images`.
        **options: Those of `Pipeline`, such as `device`, `fps`, `clock` and `join`.

    Raises:
        SourceError: If there is no source, or none could be read.
    """
    spec = None if model is None else settings.model(model, confidence=confidence, labels=labels)
    if isinstance(index, bool):
        raise SettingsError('index is the folder to write to, as in index="results"')
    folders = {Path(folder).absolute() for folder in (video, index) if folder is not None}
    track = track or index is not None
    if not spec and (track or confidence is not None or labels is not None):
        raise SettingsError("track, index, confidence and labels need a model")
    if not spec and not images:
        raise SettingsError("model=None only decodes frames, so it goes with images=True")
    if len(folders) > 1:
        raise SettingsError("video and index go into one folder, so give both the same")
    if pixelate is not None and video is None:
        raise SettingsError("pixelate covers labels in a video, so give its folder as video=DIR")
    covered = pixelate if pixelate is None or isinstance(pixelate, str) else list(pixelate)
    if images and workers is not None:
        raise SettingsError(
            "frames stay in the process that decodes them, so images takes no workers"
        )

    def make_graph() -> Graph:
        graph = (
            one_model_graph(spec, every=every, track=track) if spec else frames_graph(every=every)
        )
        return with_outputs(
            graph, video=video is not None, index=index is not None, pixelate=covered
        )

    graph, out = make_graph(), next(iter(folders), None)
    signature(Pipeline).bind(graph, out=out, **options)
    config = RunConfig(out=out, workers=workers, **options)
    given = [source] if isinstance(source, str | os.PathLike) else source
    with HeaderProcess() as headers:
        sources = arrange(find_sources(given, out=out), config, headers)
    stats = dict[str, SourceStats]()
    if workers is None:
        with Pipeline(graph, out=out, images=images, **options) as pipeline:
            pipeline._add(sources)
            yield from pipeline
            stats = pipeline._core.summary().sources
    else:
        devices = devices_meant(config.device, open_configured_device(config))
        launcher = ProcessLauncher(devices, min(workers, len(sources)))
        yield from results_from(launcher, make_graph, config, sources, stats)
    if all(own.status == "failed" for own in stats.values()):
        raise SourceError(f"no source could be read. {next(iter(stats.values())).message}")


def make_job(
    sources: Sequence[SourceSpec],
    graph: Graph,
    make_graph: Callable[[], Graph],
    config: RunConfig,
    head_start: HeadStart,
    *,
    has_plugins: bool,
) -> BaseJob:
    """Chooses where a job runs: in this process, in workers, or on a Ray cluster.

    Each worker calls `make_graph` for its own, since scripts and plugins cannot be sent.
    """
    count = config.workers
    if config.ray is not None:
        actors = partial(RayLauncher, config.ray, config.device, count)
        return DistributedJob(sources, make_graph, config, actors)
    device = open_configured_device(config)
    devices = devices_meant(config.device, device)
    # A plugin may count on seeing all of the sources.
    if count is None and not has_plugins and default_count(devices, sources, encodes=False) > 1:
        nodes = nodes_for(graph, sources[0].name, sources[0].params)
        encodes = bool(options_for(VideoSink, nodes))
        default = default_count(devices, sources, encodes=encodes)
        count = default if default > 1 else None
    if count is None:
        head_start.close()
        return Job(sources, graph, config, device)
    count = min(count, len(sources))
    processes = partial(ProcessLauncher, devices, count, start=head_start.start_helper)
    return DistributedJob(sources, make_graph, config, processes, automatic=not config.workers)
