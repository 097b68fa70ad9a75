"""The command `export`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from .common import FolderArgument, plain, reporting


def export(
    folder: FolderArgument,
    format: Annotated[str, typer.Option(metavar="coco|yolo|mot", help="The data set's format.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    images: Annotated[
        bool, typer.Option("--images", help="Also save the frames, from the sources' files.")
    ] = False,
    interval: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Take one frame in each such time, such as 2s or 5m."),
    ] = None,
    below: Annotated[
        float | None,
        typer.Option(metavar="SCORE", help="Take only frames with an object that scores less."),
    ] = None,
    source: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this source. May be repeated.")
    ] = None,
    unpixelated: Annotated[
        bool, typer.Option("--unpixelated", help="Save frames that show what the job pixelated.")
    ] = False,
) -> None:
    """Write a folder of results as a data set, to correct, train on or score."""
    from ..tools.export import DatasetExport
    from ..util.units import parse_duration
    from .display import progress_bar

    with reporting(exit_status=2):
        dataset = DatasetExport(
            folder,
            format,
            sources=source or (),
            images=images,
            unpixelated=unpixelated,
            interval_seconds=None if interval is None else parse_duration(interval, "--interval"),
            below=below,
        )
        with progress_bar(dataset.progress):
            dataset.write(out)
    said = f"{dataset.frames:,} frame(s) with {dataset.objects:,} object(s) are in {out}"
    Console(highlight=False).print(plain(said), soft_wrap=True)
