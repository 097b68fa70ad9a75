"""Text on plates, as shapes."""

from __future__ import annotations

import itertools
import struct
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .glyphs import Atlas
from .placement import Placement
from .shapes import FIELDS, GLYPH, PLATE, SUBPIXELS, Table, tables

MAX_CHARACTERS = 60
# Accents and control characters take no room, so more is read than is shown.
_MAX_READ = 8 * MAX_CHARACTERS
_MAX_REMEMBERED = 8192
_ROW = struct.Struct(f"{FIELDS}i")


def printable(text: str) -> str:
    """One line, with accents joined to their letters, of a length that can be read."""
    if not (text.isascii() and text.isprintable()):
        line = " ".join(unicodedata.normalize("NFC", text).split())
        text = "".join(filter(str.isprintable, line))
    return text if len(text) <= MAX_CHARACTERS else text[: MAX_CHARACTERS - 1] + "…"


def plate_height(text_size: int) -> int:
    return 2 * round(text_size * 0.68)


class Lettering:
    """Lays out labels in one font, for one placement."""

    def __init__(self, atlas: Atlas, font: str | None, placement: Placement) -> None:
        self._atlas, self._area = atlas, placement.area
        self._style = font, placement.text_size, placement.area[2] - placement.area[0]
        self.height = plate_height(placement.text_size)

    def labels(
        self,
        texts: Sequence[str],
        anchors: ArrayLike,
        paints: ArrayLike,
        align: ArrayLike = (0, 0),
    ) -> Table:
        """Each with its top left at its anchor, less `align` of its size, or as near as fits."""
        shapes = np.frombuffer(b"".join(map(self._label, texts)), np.int32).reshape(-1, FIELDS)
        places = np.asarray(anchors, float), np.array(align, float, ndmin=2)
        paints = np.asarray(paints, np.int32)
        return tables().labels(shapes, *places, paints, self.height, self._area)

    def _label(self, text: str) -> bytes:
        known, key = self._atlas.labels, (self._style, text[:_MAX_READ])
        if not (label := known.get(key)):
            if len(known) >= _MAX_REMEMBERED:
                known.clear()
            label = known[key] = _laid_out(self._atlas, *self._style, key[1])
        return label


def _laid_out(atlas: Atlas, font: str | None, size: int, room: int, text: str) -> bytes:
    """A plate and its glyphs, without paint and from the plate's corner."""
    padding, height, radius = round(size * 0.35), plate_height(size), size // 7
    glyphs = [atlas.glyph(font, size, character) for character in printable(text)]
    pens = list(itertools.accumulate([glyph.advance for glyph in glyphs], initial=padding))
    if pens[-1] + padding > room:
        ellipsis = atlas.glyph(font, size, "…")
        kept = sum(pen + ellipsis.advance + padding <= room for pen in pens[1:])
        glyphs[kept:], pens[kept + 1 :] = [ellipsis], [pens[kept] + ellipsis.advance]
    width, baseline = round(pens[-1] + padding), round(height / 2 + size * 0.34)

    def row(x0: int, y0: int, x1: int, y1: int, radius: int, kind: int, detail: int) -> bytes:
        s = SUBPIXELS
        return _ROW.pack(x0 * s, y0 * s, x1 * s, y1 * s, radius * s, kind, 0, detail)

    rows = [row(radius, radius, width - radius, height - radius, radius, PLATE, 0)]
    for glyph, pen in zip(glyphs, map(round, pens), strict=False):
        x0, y0, x1, y1 = glyph.corners
        if x1 > x0:
            rows.append(
                row(pen + x0, baseline + y0, pen + x1, baseline + y1, 0, GLYPH, glyph.start)
            )
    return b"".join(rows)
