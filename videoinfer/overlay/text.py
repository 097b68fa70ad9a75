"""Text as shapes: fonts, the glyph atlas, and labels on plates."""

import functools
import itertools
import logging
import struct
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from ..errors import SettingsError
from .canvas import Viewport
from .shapes import FIELDS, GLYPH, PLATE, SUBPIXELS, Table, shape_routines

ATLAS_BYTES = 8 << 20
# Blank glyphs cost something too, so that the bytes bound the number of entries.
_MIN_GLYPH_BYTES = 256
_NO_CHARACTER = "\uffff"
MAX_CHARACTERS = 60
# Accents and control characters take no room, so more is read than is shown.
_MAX_READ = 8 * MAX_CHARACTERS
# Common ones with wide coverage: first of alphabets, and then of Chinese, Japanese and Korean.
_SYSTEM_FONTS = (
    "DejaVuSans.ttf NotoSans-Regular.ttf NotoSansCJK-Regular.ttc NotoSansCJK-VF.ttc "
    "wqy-microhei.ttc wqy-zenhei.ttc DroidSansFallbackFull.ttf"
).split()
_MAX_CACHED_LABELS = 8192
_ROW = struct.Struct(f"{FIELDS}i")

log = logging.getLogger(__name__)
# FreeType's faces are not safe to share, so this covers them as well as the atlas.
_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class Glyph:
    """One rendered character, whose rows lie in the atlas from `start` on.

    `corners` are relative to the pen on the baseline.
    """

    advance: float
    corners: tuple[int, int, int, int] = (0, 0, 0, 0)
    start: int = 0


class Atlas:
    """Glyphs of any fonts and sizes in one block that a GPU can mirror. Thread-safe.

    Pillow renders each on first use, as coverage from 0 to 255. The first `used` bytes never
    change, so a copy is brought up to date by adding the rest.
    """

    def __init__(self) -> None:
        self.coverage = np.zeros(ATLAS_BYTES, np.uint8)
        self.used = 0
        # Labels point into their atlas, so they are cached here and go when it goes.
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
    """From the first font that has it, or else without its accent, or else as a box."""
    for text in dict.fromkeys([character, unicodedata.normalize("NFKD", character)[0]]):
        for name in _fonts_to_try(font):
            drawn = _rendered(name, size, text)
            if text == " " or drawn != _rendered(name, size, _NO_CHARACTER):
                return drawn
        _warn_of_gaps(font)
    return _rendered(None, size, _NO_CHARACTER)


def _fonts_to_try(font: str | None) -> Iterator[str | None]:
    """A named font looks the same on every machine, so only the built-in one stands in for it."""
    yield from dict.fromkeys([font, None])
    if not font:
        yield from filter(None, map(_installed, _SYSTEM_FONTS))


@functools.cache
def _installed(name: str) -> str | None:
    """Its path, if Pillow finds it in the system's folders of fonts."""
    try:
        return str(ImageFont.truetype(name).path)
    except OSError:
        return None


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
    advice = "Name a font that has them" if font else "Install Noto Sans CJK, or name a font"
    log.warning("%s lacks characters of some labels. %s.", which, advice)


def printable(text: str) -> str:
    """One line, with accents joined to their letters, of a length that can be read."""
    if not (text.isascii() and text.isprintable()):
        line = " ".join(unicodedata.normalize("NFC", text).split())
        text = "".join(filter(str.isprintable, line))
    return text if len(text) <= MAX_CHARACTERS else text[: MAX_CHARACTERS - 1] + "…"


def plate_height(text_size: int) -> int:
    return 2 * round(text_size * 0.68)


class TextLayout:
    """Lays out labels in one font, for one viewport."""

    def __init__(self, atlas: Atlas, font: str | None, viewport: Viewport) -> None:
        self._atlas, self._area = atlas, viewport.area
        self._style = font, viewport.text_size, viewport.area[2] - viewport.area[0]
        self.height = plate_height(viewport.text_size)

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
        return shape_routines().labels(shapes, *places, paints, self.height, self._area)

    def _label(self, text: str) -> bytes:
        known, key = self._atlas.labels, (self._style, text[:_MAX_READ])
        if not (label := known.get(key)):
            if len(known) >= _MAX_CACHED_LABELS:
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
