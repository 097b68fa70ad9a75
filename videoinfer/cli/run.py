"""`videoinfer run`."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from .common import DeviceFlag, EngineFlag, SkipCheckFlag, reporting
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
    skip_engine_check: SkipCheckFlag = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace earlier results.")
    ] = False,
) -> None:
    """Detect objects in videos, and write one JSON line for each frame.

    Exit status: 0 if every source is ok, 1 if any is partial or failed, 2 if nothing ran.
    """
    # Imported here, so that --help and a mistyped flag answer at once.
    from ..devices import open_device
    from ..graph.builder import Graph
    from ..jobs.job import Job
    from ..media.discovery import find_sources
    from ..models import hub, settings

    with reporting(exit_status=2):
        spec = settings.model(
            hub.DEFAULT_MODEL if model is None else model,
            confidence=confidence,
            labels=None if labels is None else [x.strip() for x in labels.split(",") if x.strip()],
            check_engine=False if skip_engine_check else None,
        )
        job = Job(
            find_sources(sources),
            Graph(lambda stream: stream.infer(spec, every=every)),
            out,
            device=open_device(device, require_zero_copy=require_zero_copy),
            engine=engine,
            overwrite=overwrite,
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
