"""Draws results on pictures, as NV12 for an encoder.

Only the options are here, so that describing a graph loads no OpenCV or Pillow.
"""

from typing import Annotated

import msgspec


class DrawOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What to draw. See docs/reference/lua.md."""

    boxes: bool = True
    labels: bool = True
    trail_seconds: Annotated[float, msgspec.Meta(ge=0, le=60)] = 1.0
    masks: bool = True
    skeletons: bool = True
    zones: bool = True
    pixelate: tuple[str, ...] = ()
    font: str | None = None
