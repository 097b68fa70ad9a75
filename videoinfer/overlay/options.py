"""What to draw, apart from the drawing so that describing a graph loads no Pillow or Numba."""

from __future__ import annotations

from typing import Annotated

import msgspec


class DrawOptions(msgspec.Struct, frozen=True, kw_only=True):
    """See docs/overlay.md."""

    boxes: bool = True
    labels: bool = True
    trail_seconds: Annotated[float, msgspec.Meta(ge=0, le=60)] = 1.0
    masks: bool = True
    skeletons: bool = True
    zones: bool = True
    pixelate: tuple[str, ...] = ()
    font: str | None = None
