"""`videoinfer run`."""

from __future__ import annotations

import logging
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from . import choices
from .common import DecoderFlag, DeviceFlag, EngineFlag, PluginFlag, SkipCheckFlag, reporting
from .display import print_closing_table, progress_bar
from .stopping import Signals

log = logging.getLogger(__name__)


def run(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Folder for the results.")],
    sources: choices.SourcesArgument = None,
    source_list: choices.ListFlag = None,
    model: choices.ModelFlag = None,
    graph: choices.GraphFlag = None,
    plugin: PluginFlag = None,
    track: choices.TrackFlag = False,
    every: choices.EveryFlag = 1,
    fps: choices.FpsFlag = None,
    keyframes: choices.KeyframesFlag = False,
    rate: choices.RateFlag = None,
    confidence: choices.ConfidenceFlag = None,
    labels: choices.LabelsFlag = None,
    pace: choices.PaceFlag = None,
    video: choices.VideoFlag = False,
    pixelate: choices.PixelateFlag = None,
    parquet: choices.ParquetFlag = False,
    publish: choices.PublishFlag = None,
    rotate_seconds: choices.RotateFlag = 3600,
    untagged_matrix: choices.UntaggedFlag = None,
    write_params: choices.WriteParamsFlag = False,
    device: DeviceFlag = "auto",
    engine: EngineFlag = "auto",
    decoder: DecoderFlag = "auto",
    require_zero_copy: choices.ZeroCopyFlag = False,
    open_sources: Annotated[
        int | None,
        typer.Option(metavar="N", help="Files a process reads at once. Default: 16 on a GPU."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Processes, replaced if they die. Default: by the hardware."
        ),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster, or on `auto`.")
    ] = None,
    skip_engine_check: SkipCheckFlag = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again, and replace earlier results.")
    ] = False,
) -> None:
    """Run models over videos, and write one JSON line for each frame.

    The same command again goes on from where the last one stopped.

    Exit status: 0 if every source is ok, 1 if any is partial or failed, 2 if nothing ran.
    """
    flags = dict(locals())
    with Signals() as signals:
        # Imported here, so that --help and a mistyped flag answer at once.
        from ..config import RunConfig
        from ..jobs.process import allow_many_descriptors
        from ..jobs.run import make_job

        with reporting(exit_status=2):
            config, make_graph = RunConfig.from_arguments(flags), choices.graph_maker(flags)
            chosen = make_graph()
            found = choices.chosen_sources(sources, source_list, out, pace)
            allow_many_descriptors()
            job = make_job(found.sources, chosen, make_graph, config, has_plugins=bool(plugin))
            job.passed_over = found.passed_over.summary()
            job.start()
        signals.call(job.stop)
        again = "run the same command again" + " without --overwrite" * overwrite
        with closing(job), reporting(exit_status=1, advice=f"To go on, {again}."):
            with progress_bar(job.progress):
                job.finish()
            summary = job.summary()
            own = summary.sources = {name: summary.sources[name] for name in job.source_names}
            print_closing_table(summary, job.label_counts, out)
            refused = any(publisher.errors for publisher in summary.publishers.values())
            status = int(refused or any(source.status != "ok" for source in own.values()))
            if signals.received and not all(s.finished or s.state for s in own.values()):
                log.warning("Stopped. To go on, %s.", again)
            signals.leave_soon(status, has_plugins=bool(plugin))
    raise typer.Exit(status)
