"""Fills in the templates of self-contained pages, which have no script and nothing to fetch."""

import base64
import hashlib
from datetime import tzinfo
from importlib.resources import files
from typing import Any

import jinja2

from .formats import clock_time, duration, number, video_time


def render_page(command: str, contents: dict[str, Any], zone: tzinfo) -> bytes:
    """That command's page, with its clock times in that zone."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, duration=duration, video_time=video_time)
    environment.filters["clock"] = lambda seconds, *pattern: clock_time(seconds, zone, *pattern)
    sheets = "server/static/base.css", "tools/report/templates/report.css"
    style = "".join(files("videoinfer").joinpath(sheet).read_text("utf-8") for sheet in sheets)
    page = environment.get_template(f"{command}.html").render(
        contents,
        command=command,
        zone=zone,
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )
    return page.encode(errors="replace")
