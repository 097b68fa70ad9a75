"""`videoinfer verify`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from .common import DecoderFlag, DeviceFlag, EngineFlag, plain, reporting

if TYPE_CHECKING:
    from ..tools.verify import VerifyReport

_VERDICTS = {True: ("agrees", "green"), False: ("DIFFERS", "bold red"), None: ("-", "dim")}


def verify(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="As for run --model.")],
    video: Annotated[str, typer.Argument(metavar="VIDEO", help="A video or image file.")],
    device: DeviceFlag = "auto",
    engine: EngineFlag = "auto",
    decoder: DecoderFlag = "auto",
    frames: Annotated[
        int, typer.Option(min=1, max=10_000, metavar="N", help="How many frames to compare.")
    ] = 16,
    every: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Take every Nth frame. Default: spread out, up to 30 apart."
        ),
    ] = None,
) -> None:
    """Run a device and engine beside the CPU reference, and show where they first differ.

    Exit status: 0 if they agree, 1 if they differ, 2 if nothing ran.
    """
    from ..devices import open_device
    from ..models import settings
    from ..sources.spec import local_path
    from ..tools.verify import verify

    with reporting(exit_status=2):
        spec, path = settings.model(model), local_path(video)
        opened = open_device(device)
        report = verify(spec, path, opened, engine, decoder=decoder, frames=frames, every=every)
    console = Console(highlight=False)
    for line in _lines(report):
        console.print(line, soft_wrap=True)
    if report.differing:
        raise typer.Exit(1)


def _lines(report: VerifyReport) -> Iterator[Text]:
    frames = report.frames
    listed = frames if len(frames) < 4 else [*frames[:2], "...", frames[-1]]
    yield plain(f"This run:   {report.chosen}")
    yield plain(f"Reference:  {report.reference}")
    yield plain(f"Frames:     {len(frames)} ({', '.join(map(str, listed))})")
    yield plain("\nPreprocessing, to hold against your training code", "bold")
    for step, description in report.recipe.items():
        yield plain(f"  {step:<15}{description}")
    yield plain("\nEach stage by itself, then all together", "bold")
    for stage in report.stages:
        verdict, style = _VERDICTS[stage.agrees]
        yield plain(f"  {stage.name:<15}{stage.product:<15}{verdict:<8}{stage.measure}", style)
        if stage.example:
            yield plain("    frame {}: {}".format(*stage.example))
    yield plain(f"\n{_conclusion(report)}", "bold")


def _conclusion(report: VerifyReport) -> str:
    if all(stage.agrees is None for stage in report.stages):
        return "This run is the reference itself. To compare, choose another --device or --engine."
    if not report.differing:
        return "They agree. If results differ from training, look at the preprocessing above."
    first = report.differing[0]
    if first is report.stages[-1]:
        return "They differ only end to end: the model magnifies small differences in its input."
    where = f"They first differ at the {first.product}, in the {first.name}."
    advice = 'Try "precision": "fp32" in its settings file, or another --engine.'
    return f"{where} {advice}" if first.name == "engine" else where
