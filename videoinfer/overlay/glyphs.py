"""Glyphs drawn by Pillow on first use, in one block of memory that a GPU can mirror."""

from __future__ import annotations

import functools
import logging
import threading
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..errors import SettingsError

ATLAS_BYTES = 8 << 20
# Blank glyphs cost something too, so that the bytes bound the number of entries.
_MIN_GLYPH_BYTES = 256
_NO_CHARACTER = "\uffff"
log = logging.getLogger(__name__)
# FreeType's faces are not safe to share, so this covers them as well as the atlas.
_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class Glyph:
    """`corners` are from the pen on the baseline. Its rows lie in the atlas from `start` on."""

    advance: float
    corners: tuple[int, int, int, int] = (0, 0, 0, 0)
    start: int = 0


class Atlas:
    """Coverage from 0 to 255, of any fonts and sizes. Safe to share between threads.

    The first `used` bytes never change, so a copy is brought up to date by adding the rest.
    """

    def __init__(self) -> None:
        self.coverage = np.zeros(ATLAS_BYTES, np.uint8)
        self.used = 0
        # Labels point into their atlas, so they are remembered here and go when it goes.
        self.labels: dict[object, bytes] = {}
        self._glyphs: dict[tuple[str | None, int, str], Glyph] = {}

    def glyph(self, font: str | None, size: int, character: str) -> Glyph:
        """Blank if there is no room. The next frame then gets a new atlas."""
        key = font, size, character
        if glyph := self._glyphs.get(key):
            return glyph
        with _lock:
            if key not in self._glyphs:
                advance, corners, coverage = _drawn(font, size, character)
                end = self.used + max(len(coverage), _MIN_GLYPH_BYTES)
                if end > len(self.coverage):
                    return Glyph(advance)
                self.coverage[self.used :][: len(coverage)] = np.frombuffer(coverage, np.uint8)
                start, self.used = self.used, end
                self._glyphs[key] = Glyph(advance, corners, start)
            return self._glyphs[key]


_atlas = Atlas()


def current_atlas() -> Atlas:
    """One with at least half of its room left, which is for the glyphs of one frame."""
    global _atlas
    with _lock:
        if _atlas.used > len(_atlas.coverage) // 2:
            _atlas = Atlas()
        return _atlas


def check_font(path: str | Path) -> None:
    """Raise SettingsError unless text can be drawn with this file."""
    _opened(str(path), 23)


def _opened(path: str, size: int) -> ImageFont.FreeTypeFont:
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise SettingsError(f"the font {path} is not a file")
        # FreeType's own message would not say why.
        Path(path).open("rb").close()
    except OSError as error:
        raise SettingsError(f"the font {path} cannot be read: {error.strerror}") from None
    try:
        font = ImageFont.FreeTypeFont(path, size, layout_engine=ImageFont.Layout.BASIC)
        font.getmask("0")
    except OSError as error:
        raise SettingsError(
            f"the font {path} is not a scalable TTF, OTF or TTC file: {error}"
        ) from None
    return font


@functools.lru_cache(maxsize=32)
def _face(font: str | None, size: int) -> ImageFont.FreeTypeFont:
    face = _opened(font, size) if font else ImageFont.load_default(size)
    if not isinstance(face, ImageFont.FreeTypeFont):
        raise SettingsError("labels need a Pillow that was built with FreeType, as its wheels are")
    return face


_Drawn = tuple[float, tuple[int, int, int, int], bytes]


def _drawn(font: str | None, size: int, character: str) -> _Drawn:
    """From the font, or else the built-in one, or else without its accent, or else as a box."""
    for text in dict.fromkeys([character, unicodedata.normalize("NFKD", character)[0]]):
        for name in dict.fromkeys([font, None]):
            drawn = _rendered(name, size, text)
            if text == " " or drawn != _rendered(name, size, _NO_CHARACTER):
                return drawn
        _warn_of_gaps(font)
    return _rendered(None, size, _NO_CHARACTER)


def _rendered(font: str | None, size: int, character: str) -> _Drawn:
    face = _face(font, size)
    # The built-in font is too thin to survive an encoder.
    weight = 0 if font else size / 60
    x0, y0, x1, y1 = (int(edge) for edge in face.getbbox(character, anchor="ls"))
    margin = 2 + int(weight)
    image = Image.new("L", (x1 - x0 + 2 * margin, y1 - y0 + 2 * margin))
    x, y = margin - x0, margin - y0
    ImageDraw.Draw(image).text((x, y), character, 255, face, "ls", stroke_width=weight)
    ink = image.getbbox() or (0, 0, 0, 0)
    corners = ink[0] - x, ink[1] - y, ink[2] - x, ink[3] - y
    # At a font's own narrow space, a track id and a score read as one number.
    advance = max(face.getlength(character), 0.42 * size if character == " " else 0)
    return advance, corners, image.crop(ink).tobytes()


@functools.lru_cache(maxsize=32)
def _warn_of_gaps(font: str | None) -> None:
    which = f"The font {font}" if font else "The built-in font"
    log.warning("%s lacks characters of some labels. Name a font that has them.", which)
