"""`videoinfer report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from .common import plain, reporting


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out of a job or server.")],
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
