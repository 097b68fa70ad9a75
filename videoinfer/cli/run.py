"""`videoinfer run`."""

import logging
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ..errors import SettingsError
from . import choices
from .common import Signals, reporting
from .display import loading_progress, print_closing_table, progress_bar

if TYPE_CHECKING:
    from ..jobs.job import BaseJob

log = logging.getLogger(__name__)


@choices.with_pipeline_flags
def run(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Folder for the results.")],
    pace: Annotated[
        Literal["once", "loop"] | None,
        typer.Option(help="Play files at their own pace, as cameras."),
    ] = None,
    clock: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN", help="Each file's start: %Y%m%d_%H%M%S in its path, or `metadata`."
        ),
    ] = None,
    join: Annotated[
        bool, typer.Option("--join", help="Read each folder's files or stills as one source.")
    ] = False,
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
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again, and replace earlier results.")
    ] = False,
    **flags: Any,
) -> None:
    """Run models over videos, and write one JSON line for each frame.

    The same command again goes on from where the last one stopped.

    Exit status: 0 if every source is ok, 1 if any is partial or failed, 2 if nothing ran.
    """
    flags |= locals()
    with Signals() as signals:
        with reporting(exit_status=2), loading_progress(animated=True):
            job = _started_job(flags)
        signals.call(job.stop)
        again = "run the same command again" + " without --overwrite" * overwrite
        with closing(job), reporting(exit_status=1, advice=f"To go on, {again}."):
            with progress_bar(job.progress):
                job.finish()
            summary = job.summary()
            own = summary.sources = {name: summary.sources[name] for name in job.source_names}
            print_closing_table(summary, job.label_counts, out)
            # A camera or a stop does not wait for a broker that is away, and that is no failure.
            waits = not (signals.received_at or any(source.state for source in own.values()))
            refused = any(
                publisher.errors or (publisher.stored and (waits or publisher.refused))
                for publisher in summary.publishers.values()
            )
            status = int(refused or any(source.status != "ok" for source in own.values()))
            if signals.received_at and not all(s.finished or s.state for s in own.values()):
                log.warning("Stopped. To go on, %s.", again)
            signals.leave_soon(status, has_plugins=bool(flags["plugin"]))
    raise typer.Exit(status)


def _started_job(flags: dict[str, Any]) -> "BaseJob":
    """Imports are here, so that --help answers at once. See also Note [A head start]."""
    from ..jobs.head_start import HeadStart
    from ..util.local_cameras import refuse_absent_cameras

    if flags["clips"] and not flags["graph"]:
        raise SettingsError("--clips saves events, so it needs --graph with a line, zone or rule")
    found, has_plugins = choices.chosen_sources(flags), bool(flags["plugin"])
    if flags["ray"] is None:
        refuse_absent_cameras(source.location for source in found.sources)
    with closing(HeadStart()) as head_start:
        # A plugin may yet change the environment that the driver and the workers see.
        if not has_plugins and flags["ray"] is None:
            count = 1 if flags["join"] else len(found.sources)
            head_start.begin(flags["device"], flags["engine"], flags["workers"], count)

        from ..config import RunConfig
        from ..jobs.process import allow_many_descriptors
        from ..jobs.run import make_job
        from ..media.decode.file_headers import HeaderProcess
        from ..sources.joining import arrange

        config, make_graph = RunConfig.from_arguments(flags), partial(choices.chosen_graph, flags)
        with HeaderProcess() as headers:
            sources = arrange(found, config, headers)
        chosen = make_graph()
        allow_many_descriptors()
        job = make_job(sources, chosen, make_graph, config, head_start, has_plugins=has_plugins)
        job.passed_over = found.passed_over.summary()
        job.start()
    return job
