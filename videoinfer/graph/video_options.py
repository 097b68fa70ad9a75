"""The options of `video`, which are those of drawing and of encoding in one table."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from ..errors import SettingsError
from ..media.encoding.options import EncodeOptions, check_url
from ..media.urls import redact
from ..options import not_default, parse_options, unknown
from ..overlay.options import DrawOptions
from .publish_options import SOURCE


@dataclass(frozen=True, repr=False)
class VideoOptions:
    """Without a `url`, the video is a file in the output folder."""

    url: str | None
    draw: DrawOptions
    encode: EncodeOptions

    def url_for(self, source_name: str) -> str | None:
        return self.url and self.url.replace(SOURCE, quote(source_name))

    def shown(self) -> dict[str, Any]:
        """Those that are not at their defaults, with no password, and no folder that may move."""
        shown = not_default(self.draw) | not_default(self.encode)
        if self.draw.font:
            shown["font"] = Path(self.draw.font).name
        return {"url": redact(self.url)} | shown if self.url else shown


def video_options(values: Mapping[str, Any], origin: str) -> VideoOptions:
    """Raises SettingsError, starting with `origin`."""
    given = {key: value for key, value in values.items() if value is not None}
    known = ("url", *DrawOptions.__struct_fields__, *EncodeOptions.__struct_fields__)
    for key in given:
        if key not in known:
            raise SettingsError(f"{origin}: {unknown('option', key, known)}")
    if isinstance(given.get("pixelate"), str):
        given["pixelate"] = [given["pixelate"]]
    if isinstance(given.get("font"), os.PathLike):
        given["font"] = os.fspath(given["font"])

    def part(schema: type[msgspec.Struct]) -> Any:
        own = {key: value for key, value in given.items() if key in schema.__struct_fields__}
        return parse_options(schema, own, origin)

    options = VideoOptions(given.get("url"), part(DrawOptions), part(EncodeOptions))
    if options.url is not None:
        try:
            if not isinstance(options.url, str):
                raise SettingsError("url must be text")
            check_url(options.url)
        except SettingsError as error:
            raise SettingsError(f"{origin}: {error}") from None
    return options
