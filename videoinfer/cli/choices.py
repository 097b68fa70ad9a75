"""The flags that `run` and `serve` share, and the sources and graph that they choose."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ..errors import SettingsError
from ..jobs.chosen_graph import chosen_graph as chosen_graph
from .common import DecoderFlag, DeviceFlag, EngineFlag, PluginFlag, SkipCheckFlag

if TYPE_CHECKING:
    from ..sources.discovery import DiscoveredSources

log = logging.getLogger(__name__)


def _pipeline_flags(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE...", help="Video or image files, folders, or cameras' URLs or numbers."
        ),
    ] = None,
    source_list: Annotated[
        Path | None,
        typer.Option("--sources", metavar="LIST.csv", help="A table of url, name and params."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="ONNX file, built engine or hf:org/repo. Default: DETR."),
    ] = None,
    graph: Annotated[
        Path | None,
        typer.Option(metavar="FILE.lua", help="A script's graph, in place of one model."),
    ] = None,
    plugin: PluginFlag = None,
    track: Annotated[bool, typer.Option("--track", help="Give objects lasting ids.")] = False,
    every: Annotated[int, typer.Option(min=1, metavar="N", help="Process every Nth frame.")] = 1,
    fps: Annotated[
        float | None,
        typer.Option(metavar="X", help="Process so many frames for each second of video."),
    ] = None,
    keyframes: Annotated[bool, typer.Option("--keyframes", help="Process only keyframes.")] = False,
    rate: Annotated[
        float | None, typer.Option(metavar="X", help="Frames a second of sources that state none.")
    ] = None,
    timezone: Annotated[
        str | None,
        typer.Option(metavar="ZONE", help="Of clock times, such as Europe/Berlin."),
    ] = None,
    confidence: Annotated[
        float | None,
        typer.Option(metavar="X", help="Keep objects that score above this, from 0 to 1."),
    ] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="A,B", help="Keep only these classes.")
    ] = None,
    video: Annotated[
        bool,
        typer.Option("--video", help="Also write each source as a video, with the results drawn."),
    ] = False,
    pixelate: Annotated[
        str | None, typer.Option(metavar="A,B", help="As --video, with these labels covered.")
    ] = None,
    clips: Annotated[
        bool, typer.Option("--clips", help="Also save a crop and a clip of each event.")
    ] = False,
    index: Annotated[
        bool, typer.Option("--index", help="Also track, and index each track for `search`.")
    ] = False,
    parquet: Annotated[
        bool, typer.Option("--parquet", help="Also write tables with one row for each object.")
    ] = False,
    publish: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Send records to an MQTT or Kafka broker, or a webhook."),
    ] = None,
    rotate_seconds: Annotated[
        int, typer.Option(min=1, metavar="N", help="How often a live source gets a new file.")
    ] = 3600,
    keep: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Delete live sources' output at this age, such as 7d."),
    ] = None,
    max_disk: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Delete the oldest of it past this size, such as 200G."),
    ] = None,
    untagged_matrix: Annotated[
        Literal["bt601", "bt709"] | None,
        typer.Option(help="For video that names no colour matrix. Default: by its size."),
    ] = None,
    write_params: Annotated[
        bool, typer.Option("--write-params", help="Put each source's params into its records.")
    ] = False,
    device: DeviceFlag = "auto",
    engine: EngineFlag = "auto",
    decoder: DecoderFlag = "auto",
    require_zero_copy: Annotated[
        bool,
        typer.Option("--require-zero-copy", help="Refuse to copy pixels or tensors via the host."),
    ] = False,
    skip_engine_check: SkipCheckFlag = False,
) -> None: ...


def with_pipeline_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags that `run` and `serve` share, which come to it in `**flags`."""
    *own, _ = signature(command, eval_str=True).parameters.values()
    shared = signature(_pipeline_flags, eval_str=True).parameters.values()
    flags = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in (*own, *shared)]
    vars(command)["__signature__"] = Signature(flags)
    command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return command


def chosen_sources(flags: Mapping[str, Any]) -> DiscoveredSources:
    from ..sources.discovery import find_sources
    from ..sources.source_list import read_source_list

    typed, table = flags["sources"], flags["source_list"]
    if not typed and not table:
        raise SettingsError("give a file, a folder, a URL or --sources LIST.csv")
    listed = read_source_list(table) if table else ()
    found = find_sources([*(typed or ()), *listed], out=flags["out"], pace=flags["pace"])
    if found.passed_over:
        log.info("%s", found.passed_over.line())
    return found
