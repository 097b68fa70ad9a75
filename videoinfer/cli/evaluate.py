"""`videoinfer eval`."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table

from .common import DeviceFlag, EngineFlag, ModelArgument, SkipCheckFlag, plain, reporting
from .display import loading_progress, progress_bar


def evaluate(
    model: ModelArgument,
    data: Annotated[
        Path,
        typer.Option(metavar="FILE", help="COCO JSON, a YOLO data.yaml, or a folder of classes."),
    ],
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The images, if they are somewhere else.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which part of the data set. Default: val.")
    ] = None,
    confidence: Annotated[
        float | None,
        typer.Option(metavar="X", help="Score what is above this. Default: 0.001, as in training."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    device: DeviceFlag = "auto",
    engine: EngineFlag = "auto",
    skip_engine_check: SkipCheckFlag = False,
) -> None:
    """Score a model on labelled images: mAP or top-1, and the best confidence for each class.

    Exit status: 0 if every image was scored, 1 if any is missing or unreadable, 2 if none was.
    """
    from ..config import RunConfig
    from ..models import settings
    from ..tools.evaluation import Evaluation, read_dataset

    with reporting(exit_status=2):
        settings.Settings.parse({"confidence": confidence}, "--confidence")
        spec = settings.model(model, check_engine=False if skip_engine_check else None)
        dataset, config = read_dataset(data, images, split), RunConfig(device=device, engine=engine)
        with loading_progress(animated=True):
            evaluation = Evaluation(spec, dataset, config, confidence)
        with closing(evaluation), progress_bar(evaluation.progress):
            report = evaluation.run()
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(report)))
    else:
        console = Console(highlight=False)
        for part in _tables(report):
            console.print(part)
    console = Console(stderr=as_json, highlight=False, soft_wrap=True)
    for line in _remarks(report):
        console.print(plain(line, "yellow"))
    raise typer.Exit(int(bool(report["skipped"])))


def _tables(report: dict[str, Any]) -> Iterator[RenderableType]:
    yield plain("{model} on {device} with {engine}: {images:,} images in {folder}".format(**report))
    if "top1" in report:
        yield _by_class(report, {"Top-1": "top1", "Top-5": "top5"})
        return
    columns = {"mAP": "map", "mAP50": "map50", "Precision": "precision", "Recall": "recall"}
    for kind in "boxes", "masks", "keypoints":
        if figures := report if kind == "boxes" else report.get(kind):
            table = _table(kind.capitalize(), "Confidence", *columns)
            for name, row in ("scored", figures), ("a plain run", figures["run"]):
                table.add_row(name, f"{row['confidence']:g}", *_cells(row, *columns.values()))
            yield table
            yield _by_class(figures, {"mAP": "map", "mAP50": "map50"})


def _by_class(figures: dict[str, Any], columns: dict[str, str]) -> Table:
    table = _table("Class", "Labels", *columns, "Best confidence", "Precision", "Recall")
    for name, row in ("all", figures), *figures["classes"].items():
        if row["labels"]:
            best = _cells(row["suggested"] or {}, "confidence", "precision", "recall")
            table.add_row(plain(name), f"{row['labels']:,}", *_cells(row, *columns.values()), *best)
    return table


def _table(first: str, *others: str) -> Table:
    figures = (Column(name, justify="right", no_wrap=True) for name in others)
    return Table(
        Column(first, overflow="fold"), *figures, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0)
    )


def _cells(row: dict[str, Any], *keys: str) -> list[str]:
    return ["-" if row.get(key) is None else f"{row[key]:.3f}" for key in keys]


def _remarks(report: dict[str, Any]) -> Iterator[str]:
    from ..tools.evaluation.dataset import listed

    if names := report["only_in_data"]:
        yield (
            f"Not scored, since the model has no such class: {sum(names.values()):,} label(s) "
            f"of {listed(names)}"
        )
    if names := report["only_in_model"]:
        yield f"The data set lacks these classes of the model: {listed(names)}"
    if names := [name for name, row in report["classes"].items() if not row["labels"]]:
        yield f"Not in the mean, since they have no labels: {listed(names)}"
    yield from report["notes"]
    if skipped := report["skipped"]:
        reasons = listed(f"{Path(path).name} ({reason})" for path, reason in skipped.items())
        yield f"The figures leave out {len(skipped):,} image(s) that cannot be read: {reasons}"
