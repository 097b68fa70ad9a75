"""`videoinfer run`."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from ..errors import SettingsError
from .common import DeviceFlag, EngineFlag, PluginFlag, SkipCheckFlag, reporting
from .display import print_closing_table, progress_bar


def run(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE...", help="Video or image files, or folders of them."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Folder for the results.")],
    model: Annotated[
        str | None,
        typer.Option(help="ONNX file, TensorRT engine or hf:org/repo/file.onnx. Default: DETR."),
    ] = None,
    graph: Annotated[
        Path | None,
        typer.Option(metavar="FILE.lua", help="A script's graph, in place of one model."),
    ] = None,
    plugin: PluginFlag = None,
    track: Annotated[bool, typer.Option("--track", help="Give objects lasting ids.")] = False,
    every: Annotated[int, typer.Option(min=1, metavar="N", help="Process every Nth frame.")] = 1,
    confidence: Annotated[
        float | None,
        typer.Option(metavar="X", help="Keep objects that score above this, from 0 to 1."),
    ] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="A,B", help="Keep only these classes.")
    ] = None,
    device: DeviceFlag = "auto",
    engine: EngineFlag = "auto",
    require_zero_copy: Annotated[
        bool,
        typer.Option("--require-zero-copy", help="Refuse to copy pixels or tensors via the host."),
    ] = False,
    open_sources: Annotated[
        int | None, typer.Option(metavar="N", help="Files to read at once. Default: 16 on a GPU.")
    ] = None,
    skip_engine_check: SkipCheckFlag = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace earlier results.")
    ] = False,
) -> None:
    """Run models over videos, and write one JSON line for each frame.

    Exit status: 0 if every source is ok, 1 if any is partial or failed, 2 if nothing ran.
    """
    # Imported here, so that --help and a mistyped flag answer at once.
    from ..devices import open_device
    from ..devices.base import CopyCounter
    from ..graph.builder import Graph, one_model_graph
    from ..jobs.job import Job
    from ..media.discovery import find_sources
    from ..models import hub, settings
    from ..runtime.tuning import Tuning

    with reporting(exit_status=2):
        if graph:
            given = {
                "--model": model is not None,
                "--track": track,
                "--every": every != 1,
                "--confidence": confidence is not None,
                "--labels": labels is not None,
                "--skip-engine-check": skip_engine_check,
            }
            if clashes := [flag for flag, is_given in given.items() if is_given]:
                raise SettingsError(
                    f"{', '.join(clashes)} cannot go with --graph: say it in the script"
                )
            chosen = Graph.from_lua(graph, plugins=plugin or ())
        elif plugin:
            raise SettingsError("--plugin gives names to a script, so it needs --graph")
        else:
            spec = settings.model(
                hub.DEFAULT_MODEL if model is None else model,
                confidence=confidence,
                labels=None
                if labels is None
                else [x.strip() for x in labels.split(",") if x.strip()],
                check_engine=False if skip_engine_check else None,
            )
            chosen = one_model_graph(spec, every=every, track=track)
        found = find_sources(sources, out=out).sources
        opened = open_device(device, CopyCounter(require_zero_copy=require_zero_copy))
        tuning = Tuning.for_device(opened, open_sources)
        job = Job(
            found, chosen, out, device=opened, engine=engine, overwrite=overwrite, tuning=tuning
        )
        job.start()
    with reporting(exit_status=1), _stopping_on_signals(job.stop), progress_bar(job.progress):
        job.finish()
    summary = job.summary()
    print_closing_table(summary, job.label_counts, out)
    if any(source["status"] != "ok" for source in summary["sources"].values()):
        raise typer.Exit(1)


@contextmanager
def _stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Ctrl-C and SIGTERM end the job between two writes, so that the summary matches the files."""
    previous = {
        number: signal.signal(number, lambda *_: stop())
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
