"""The command `search`."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Sequence
from datetime import tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table

from ..errors import OutputError, SettingsError
from .common import messages, plain, reporting

if TYPE_CHECKING:
    from ..retrieval.hit import Hit

log = logging.getLogger(__name__)

_FIELDS = "source track_id label start end frame box score thumbnail".split()
_FIELDS_WHERE_KNOWN = "wall_start", "wall_end", "file"
_TIME_HELP = "The source's own time, such as 90 or 1:30, or a date and time: 2026-03-01T14:30."


def search(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The --out of a job or server with --index.")
    ],
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[TEXT]", help='Such as "a white van".')
    ] = None,
    like: Annotated[
        Path | None, typer.Option(metavar="IMAGE", help="Seek what looks like this picture.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", help="The most hits to show.")] = 10,
    source: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this source. May be repeated.")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Only these classes.")
    ] = None,
    start: Annotated[
        str | None, typer.Option(metavar="TIME", help=f"Only from then on. {_TIME_HELP}")
    ] = None,
    end: Annotated[str | None, typer.Option(metavar="TIME", help="Only until then.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="M", help="Only this model's entries.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each hit, and no table.")
    ] = False,
    clips: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Cut each hit from its source, into here.")
    ] = None,
) -> None:
    """Find tracks and scenes in a folder of results, by words or by a picture.

    Exit status: 0 also if nothing matches, 1 if a hit got no clip, 2 if nothing was searched.
    """
    from ..retrieval.pictures import read_picture
    from ..retrieval.searcher import Searcher
    from ..sinks.timezone import read_timezone
    from ..tools.search.page import Query, write_page
    from ..util.timezones import zone_named
    from .display import loading_progress

    text, notes = " ".join(words) if words else None, list[str]()
    labels = [name.strip() for flag in label or () for name in flag.split(",") if name.strip()]
    with reporting(exit_status=2):
        _check_query(text, like)
        picture = None if like is None else read_picture(like)
        with loading_progress(animated=True):
            with Searcher(folder) as searcher:
                hits = searcher.search(
                    text,
                    like=picture,
                    top=top,
                    source=source,
                    label=labels or None,
                    start=start,
                    end=end,
                    model=model,
                    note=notes.append,
                )
            for note in notes:
                log.warning("%s", note)
            saved: list[Path | None] = [None] * len(hits)
            if clips and hits:
                from ..tools.search.clips import save_clips

                saved = save_clips(folder, hits, clips)
        zone = zone_named(read_timezone(folder))
        filters = {"source": ", ".join(source or ()), "label": ", ".join(labels)}
        filters |= {"from": start or "", "until": end or "", "model": model or ""}
        title = f"Like {like.name}" if like else text or ""
        query = Query(title, picture, {name: own for name, own in filters.items() if own})
        remarks = [] if hits else [f'Nothing matches "{text or like}".']
        if count := sum(map(bool, saved)):
            remarks.append(f"{count:,} clip(s) are in {clips}")
        # Before anything is printed, since a pipe's reader may leave early.
        try:
            page = write_page(folder, query, hits, saved, notes, zone)
            remarks += [f"Thumbnails are in {page}"] if hits else []
        except OutputError as error:
            log.warning("There is no page of thumbnails: %s", error)
    console = messages if as_json else Console(highlight=False)
    if as_json:
        for hit, clip in zip(hits, saved, strict=True):
            typer.echo(_line(hit, clip, has_clips=bool(clips)))
    elif hits:
        console.print(_table(hits, zone))
    for remark in remarks:
        console.print(plain(remark), soft_wrap=True)
    if clips and not all(saved):
        raise typer.Exit(1)


def _check_query(text: str | None, like: Path | None) -> None:
    from ..sources.discovery import is_still

    if (text is None) == (like is None):
        raise SettingsError(
            'after the folder of results, give either words, such as "a white van", or --like IMAGE'
        )
    if text and is_still(Path(text)):
        raise SettingsError(f"{text} names a picture: give it as --like {shlex.quote(text)}")


def _line(hit: Hit, clip: Path | None, *, has_clips: bool) -> bytes:
    """Its paths are absolute, so that a program can open them wherever it runs."""
    from ..sources.names import printable

    fields = msgspec.structs.asdict(hit)
    fields["thumbnail"] = printable(hit.thumbnail)
    line = {name: fields[name] for name in _FIELDS}
    line |= {name: fields[name] for name in _FIELDS_WHERE_KNOWN if fields[name] is not None}
    if has_clips:
        line["clip"] = clip and printable(str(clip.absolute()))
    return msgspec.json.encode(line)


def _table(hits: Sequence[Hit], zone: tzinfo) -> Table:
    from ..tools.search.page import seen_when

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in "", "Score", "Label", "Source", "Seen", "Track":
        is_number = name in ("", "Score", "Track")
        justify: JustifyMethod = "right" if is_number else "left"
        table.add_column(name, justify=justify, no_wrap=is_number, overflow="fold")
    for place, hit in enumerate(hits, 1):
        table.add_row(
            str(place),
            f"{hit.score:.2f}",
            plain(hit.label),
            plain(f"{hit.source}\n{hit.file}" if hit.file else hit.source),
            seen_when(hit, zone),
            "" if hit.track_id is None else str(hit.track_id),
        )
    return table
