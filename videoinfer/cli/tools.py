"""The commands `check`, `counts`, `report`, `verify`, `build` and `doctor`."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from ..errors import DeviceError, SettingsError
from ..util.options import option_words
from .common import (
    DecoderFlag,
    DeviceFlag,
    EngineFlag,
    FolderArgument,
    ModelArgument,
    PluginFlag,
    SkipCheckFlag,
    plain,
    reporting,
)

if TYPE_CHECKING:
    from ..graph.ops.base import Op
    from ..models.loaded import LoadedModel
    from ..models.settings import ModelSpec
    from ..tools.check import GraphChecker
    from ..tools.doctor import Check
    from ..tools.verify import VerifyReport

_VERDICTS = {True: ("agrees", "green"), False: ("DIFFERS", "bold red"), None: ("-", "dim")}
_DOCTOR_FORMAT = 1


def check(
    script: Annotated[Path | None, typer.Argument(metavar="[FILE.lua]")] = None,
    source_list: Annotated[
        Path | None,
        typer.Option("--sources", metavar="LIST.csv", help="Check each row of this list."),
    ] = None,
    stream: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Show the graph of a source of this name."),
    ] = None,
    param: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Give the script this text in stream.params."),
    ] = None,
    plugin: PluginFlag = None,
) -> None:
    """Run a script, load its models on the CPU, and print its graph as a tree.

    With --sources, tell of each row that has a fault or that the script refuses.
    """
    from ..graph.builder import Graph
    from ..graph.ops.base import ModelOp
    from ..tools.check import GraphChecker

    with reporting(exit_status=2):
        if source_list and (stream or param):
            raise SettingsError("--stream and --param cannot go with --sources, which gives both")
        if plugin and not script:
            raise SettingsError("--plugin gives names to a script, so it needs one")
        params = _params(param or [])
        checker = GraphChecker(Graph.from_lua(script, plugins=plugin or ())) if script else None
        if source_list:
            return _check_list(source_list, checker)
        if not checker:
            raise SettingsError("give a script, --sources LIST.csv, or both")
        for name in stream or ["stream"]:
            branches: dict[int | None, Tree] = {None: Tree(plain(name, "bold"))}
            for index, node in enumerate(checker.nodes(name, params)):
                model = checker.models[node.model] if isinstance(node, ModelOp) else None
                label = plain(_summary(node, model)) + plain(f"  {node.origin}", "dim")
                branches[index] = branches[node.input].add(label)
            Console().print(branches[None])


def _check_list(path: Path, checker: GraphChecker | None) -> None:
    from ..sources.source_list import SourceList
    from ..tools.check import list_faults

    table, console = SourceList.read(path), Console(highlight=False, soft_wrap=True)
    faults = list_faults(table, checker)
    for line, fault in faults.items():
        console.print(plain(f"{table.name}:{line}: {fault}"))
    if faults:
        raise SettingsError(f"{table.name} has {len(faults):,} line(s) with a fault")
    console.print(plain(f"{table.name}: {len(table.rows):,} row(s), and no fault"))


def _params(flags: list[str]) -> dict[str, str]:
    params = {}
    for flag in flags:
        key, equals, value = flag.partition("=")
        if not key or not equals:
            raise SettingsError(f"--param takes KEY=VALUE, not {flag!r}")
        if key in params:
            raise SettingsError(f"--param {key} is given twice")
        params[key] = value
    return params


def _summary(node: Op[Any], model: LoadedModel | None) -> str:
    words = [node.verb]
    if model:
        height, width = model.description.sizes.largest
        words.append(f"{model.name} ({model.settings.task}, {width}x{height})")
    return " ".join(words + option_words(node.options))


def counts(
    folder: FolderArgument,
    interval: Annotated[
        str, typer.Option(metavar="TIME", help="The length of each row, such as 5m, 1h or 1d.")
    ] = "15m",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write here, and not to stdout.")
    ] = None,
    watched_share: Annotated[
        bool, typer.Option("--watched-share", help="Add how much of each interval was watched.")
    ] = False,
) -> None:
    """Write the counts of lines, zones and movements for each interval, as CSV."""
    from ..tools.counts import CountTable
    from ..util.units import parse_duration
    from .display import progress_bar

    with reporting(exit_status=2):
        if out:
            CountTable.prepare(out)
        seconds = parse_duration(interval, "--interval")
        with closing(CountTable(folder, seconds, with_shares=watched_share)) as table:
            with progress_bar(table.progress):
                table.read()
            if out:
                table.save(out)
                Console(highlight=False).print(plain(str(out)), soft_wrap=True)
            else:
                table.write(sys.stdout.buffer)


def report(
    folder: FolderArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here, and not to DIR/report.html.")
    ] = None,
) -> None:
    """Sum up a folder of results as one HTML page."""
    from ..tools.report import HtmlReport
    from .display import progress_bar

    out = out or folder / "report.html"
    with reporting(exit_status=2):
        page = HtmlReport(folder)
        with progress_bar(page.progress):
            page.write(out)
    Console(highlight=False).print(plain(str(out)), soft_wrap=True)


def verify(
    model: ModelArgument,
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
    yield plain("\nPreprocessing, to compare with your training code", "bold")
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
        return (
            "This run is the reference itself, so it was compared only with itself, which shows "
            "nothing. To compare, choose another --device or --engine. To measure its accuracy, "
            "run: videoinfer eval MODEL --data FILE"
        )
    if not report.differing:
        return "They agree. If results differ from training, look at the preprocessing above."
    first = report.differing[0]
    if first is report.stages[-1]:
        return "They differ only end to end: the model magnifies small differences in its input."
    where = f"They first differ at the {first.product}, in the {first.name}."
    advice = 'Try "precision": "fp32" in its settings file, or another --engine.'
    return f"{where} {advice}" if first.name == "engine" else where


def build(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As for run --model.")],
    device: DeviceFlag = "auto",
    engine: EngineFlag = "auto",
    compute_capability: Annotated[
        str | None,
        typer.Option(metavar="X.Y", help="Build with TensorRT-RTX for a GPU that is not here."),
    ] = None,
    skip_engine_check: SkipCheckFlag = False,
) -> None:
    """Fetch, build and check models now, so that later runs find them in the cache."""
    from ..models import hub, settings
    from ..runtime.model import Model

    with reporting(exit_status=2):
        if compute_capability and (device != "auto" or engine not in ("auto", "tensorrt")):
            raise SettingsError(
                "--compute-capability goes with no --device, and only with tensorrt"
            )
        for file in models:
            spec = settings.model(file, check_engine=False if skip_engine_check else None)
            if compute_capability:
                outcome = f"built {_build_for_absent_gpu(spec, compute_capability)}"
            else:
                with Model(spec, device=device, engine=engine) as loaded:
                    outcome = f"ready for {loaded.engine} on {loaded.device}"
            if tower := hub.export_text_tower(spec.file):
                outcome += f", with its text tower {tower}"
            Console().print(plain(f"{file}: {outcome}"), soft_wrap=True)


def _build_for_absent_gpu(spec: ModelSpec, compute_capability: str) -> Path:
    """Put a TensorRT-RTX engine in the cache. It is checked when a GPU first loads it."""
    from ..engines.tensorrt.build import cached_plan
    from ..engines.tensorrt.library import library
    from ..models.hub import model_path
    from ..models.loaded import errors_naming
    from ..models.loading import OnnxModel
    from ..models.model_file import ModelFile

    with errors_naming(spec.file):
        if not library().is_rtx:
            raise DeviceError(
                "only TensorRT-RTX builds for an absent GPU: see the [nvidia-rtx] extra"
            )
        model = OnnxModel(ModelFile(spec, model_path(spec.file), "tensorrt"), threads=0)
        options = model.options("tensorrt", on_gpu=True)
        return cached_plan(model.network, options, compute_capability)


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for a bug report.")] = False,
) -> None:
    """Try each device, decoder, encoder and engine, and say how to get those that are missing."""
    from ..tools.doctor import CheckProcess, Diagnostics, system

    about, console = system(), Console(highlight=False, soft_wrap=True)
    with tempfile.TemporaryDirectory() as folder, closing(CheckProcess(Path(folder))) as run:
        checks = Diagnostics(run)
        if as_json:
            report = {"format": _DOCTOR_FORMAT, **about, "checks": list(checks)}
            typer.echo(msgspec.json.format(msgspec.json.encode(report)))
            return
        packages = ", ".join(map(" ".join, (about["drivers"] | about["packages"]).items()))
        console.print(plain(f"Python {about['python']} on {about['platform']}\n{packages}"))
        for kind, of_kind in groupby(checks, lambda check: check.kind):
            console.print(plain(f"\n{kind.capitalize()}s", "bold"))
            for _, alike in groupby(of_kind, lambda check: (check.name, check.device)):
                _print_checks(console, alike)


def _print_checks(console: Console, checks: Iterable[Check]) -> None:
    """One line for all the codecs that fare alike."""
    by_outcome: dict[tuple[bool, str], list[Check]] = {}
    for check in checks:
        by_outcome.setdefault((check.works, check.detail), []).append(check)
    for (works, detail), alike in by_outcome.items():
        name, device = alike[0].name, alike[0].device
        title = name if device in (name, "cpu") else f"{name} on {device}"
        codecs = ", ".join(check.codec for check in alike if check.codec)
        # A fault that all its codecs share is the decoder's or encoder's own.
        facts = filter(None, [codecs if works or len(by_outcome) > 1 else "", detail])
        mark = plain("  works  ", "green") if works else plain("  no     ", "yellow")
        console.print(mark + plain(f"{title:<22} {': '.join(facts)}".rstrip()))
