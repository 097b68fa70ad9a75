"""The options of `video`, which are those of drawing and of encoding in one table."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from ..errors import SettingsError
from ..media.encode.options import EncodeOptions, check_url
from ..overlay.options import DrawOptions
from ..sinks.publishing.options import SOURCE
from ..util.options import not_default, parse_options, unknown
from ..util.urls import redact


@dataclass(frozen=True, repr=False)
class VideoOptions:
    """The options of one video. Without a `url`, it is a file in the output folder.

    Attributes:
        inherits: It has no `pixelate` of its own, so it covers all that its graph does.
    """

    url: str | None
    draw: DrawOptions
    encode: EncodeOptions
    inherits: bool

    def pixelating(self, of_graph: Sequence[str], of_flag: Sequence[str]) -> VideoOptions:
        """With the labels that it must cover, given all of its graph's and those of --pixelate."""
        own = tuple(of_graph) if self.inherits else self.draw.pixelate
        # The flag asks for a covered file, so only a stream can stay clear beside it.
        if own or self.inherits or not self.url:
            own += tuple(label for label in of_flag if label not in own)
        return replace(self, draw=msgspec.structs.replace(self.draw, pixelate=own))

    def url_for(self, source_name: str) -> str | None:
        return self.url and self.url.replace(SOURCE, quote(source_name))

    def shown(self) -> dict[str, Any]:
        """Those that are not at their defaults, with no password, and no folder that may move."""
        shown = not_default(self.draw) | not_default(self.encode)
        if self.url and self.inherits:
            # These are in a job's fingerprint, and what a stream inherits changes no stored file.
            shown.pop("pixelate", None)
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
    is_clear = given.get("pixelate") is False
    if is_clear:
        del given["pixelate"]
    elif isinstance(given.get("pixelate"), str):
        given["pixelate"] = [given["pixelate"]]
    if isinstance(given.get("font"), os.PathLike):
        given["font"] = os.fspath(given["font"])

    def part(schema: type[msgspec.Struct]) -> Any:
        own = {key: value for key, value in given.items() if key in schema.__struct_fields__}
        return parse_options(schema, own, origin)

    draw = part(DrawOptions)
    inherits = not (is_clear or draw.pixelate)
    options = VideoOptions(given.get("url"), draw, part(EncodeOptions), inherits)
    if options.url is not None:
        try:
            if not isinstance(options.url, str):
                raise SettingsError("url must be text")
            check_url(options.url)
        except SettingsError as error:
            raise SettingsError(f"{origin}: {error}") from None
    return options
