"""`run`: one model over sources, as a generator of results."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..config import RunConfig, Sampling
from ..devices import open_device
from ..devices.base import CopyCounter
from ..errors import SettingsError, SourceError
from ..frames import UntaggedMatrix
from ..graph.builder import Graph, frames_graph, one_model_graph, with_outputs
from ..models import settings
from ..models.hub import DEFAULT_MODEL
from ..results import Result
from ..runtime.pipeline import Pipeline
from ..sources.discovery import find_sources
from ..sources.locations import Location
from ..sources.spec import SourceSpec
from .brief import Brief


def run(
    source: Location | Iterable[Location],
    *,
    model: settings.ModelSpec | Location | None = DEFAULT_MODEL,
    every: int = 1,
    fps: float | None = None,
    keyframes: bool = False,
    rate: float | None = None,
    confidence: float | None = None,
    labels: Iterable[str] | None = None,
    track: bool = False,
    device: str = "auto",
    engine: str = "auto",
    decoder: str = "auto",
    require_zero_copy: bool = False,
    untagged_matrix: UntaggedMatrix | None = None,
    images: bool = False,
    video: str | os.PathLike[str] | None = None,
    pixelate: str | Iterable[str] | None = None,
    workers: int | None = None,
) -> Generator[Result, None, None]:
    """Run one model over files, folders and cameras, yielding results in order within each source.

    Work starts with the iteration, and stops when the generator ends or is dropped. A file that
    cannot be read is logged and the others go on.

    Args:
        source: A video or image file, a folder (searched recursively), a URL, or a list of these.
        model: A model's file or name, or `vi.model(...)` for further settings. With None
            and `images`, frames are only decoded.
        every: Process the frames whose number is a multiple of this.
        fps: As for `Pipeline`.
        keyframes: As for `Pipeline`.
        rate: As for `Pipeline`.
        confidence: Keep the objects that score above this.
        labels: Keep only these classes.
        track: Give objects ids that last from frame to frame.
        device: As for `Pipeline`.
        engine: As for `Pipeline`.
        decoder: As for `Pipeline`.
        require_zero_copy: As for `Pipeline`.
        untagged_matrix: As for `Pipeline`.
        images: As for `Pipeline`.
        video: A folder, in which each source gets an annotated video.
        pixelate: The labels that are covered in those videos.
        workers: Run in so many other processes, which are replaced if they die. Not with `images`.

    Raises:
        SourceError: If there is no source, or none could be read.
    """
    spec = None if model is None else settings.model(model, confidence=confidence, labels=labels)
    if not spec and (track or confidence is not None or labels is not None):
        raise SettingsError("track, confidence and labels need a model")
    if not spec and not images:
        raise SettingsError("model=None only decodes frames, so it goes with images=True")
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
        return with_outputs(graph, video=video is not None, pixelate=covered)

    graph, out = make_graph(), None if video is None else Path(video).absolute()
    given = [source] if isinstance(source, str | os.PathLike) else source
    sources, reports = find_sources(given, out=out).sources, dict[str, dict[str, Any]]()
    options: dict[str, Any] = {
        "engine": engine,
        "decoder": decoder,
        "require_zero_copy": require_zero_copy,
        "out": out,
        "rate": RunConfig(rate=rate).rate,
    }
    if workers is None:
        options |= {"fps": fps, "keyframes": keyframes, "untagged_matrix": untagged_matrix}
        with Pipeline(graph, device=device, images=images, **options) as pipeline:
            pipeline._add(sources)
            yield from pipeline
            reports = pipeline.summary()["sources"]
    else:
        options |= {"sampling": Sampling.of(fps, keyframes), "untagged": untagged_matrix}
        yield from _in_workers(sources, Brief(make_graph, **options), device, workers, reports)
    if all(report["status"] == "failed" for report in reports.values()):
        raise SourceError(f"no source could be read. {next(iter(reports.values()))['message']}")


def _in_workers(
    sources: Sequence[SourceSpec],
    brief: Brief,
    device: str,
    workers: int,
    reports: dict[str, dict[str, Any]],
) -> Iterator[Result]:
    from .cluster.processes import ProcessLauncher
    from .cluster.sizing import checked_count, devices_meant
    from .cluster.streaming import results_from

    count = min(checked_count(workers), len(sources))
    opened = open_device(device, CopyCounter(require_zero_copy=brief.require_zero_copy))
    return results_from(
        ProcessLauncher(devices_meant(device, opened), count), brief, sources, reports
    )
