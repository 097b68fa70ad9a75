"""`videoinfer doctor`."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich.console import Console

from .common import plain

if TYPE_CHECKING:
    from ..tools.doctor import Check

_FORMAT = 1


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for a bug report.")] = False,
) -> None:
    """Try each device, decoder, encoder and engine, and say how to get those that are missing."""
    from ..tools.doctor import CheckProcess, Diagnostics, system

    about, console = system(), Console(highlight=False, soft_wrap=True)
    with tempfile.TemporaryDirectory() as folder, closing(CheckProcess(Path(folder))) as run:
        checks = Diagnostics(run)
        if as_json:
            report = {"format": _FORMAT, **about, "checks": list(checks)}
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
