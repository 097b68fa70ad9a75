"""Lua 5.5's compiled form, as far as checkpoints need it.

Note [Closures by number]
    A checkpoint holds no code. It names a closure's function by its place among the script's
    functions, in the order in which they are written. Lua can neither tell that place nor make a
    closure of a function that is nested in another. So the number is put where Lua keeps the
    function's last line, which nothing else reads, and a closure is made by moving the function's
    code, from the script as it was just compiled, into a chunk that only returns it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

_HEADER_BYTES = 41
_INTEGER, _FLOAT, _STRINGS = 3, 19, (4, 20)
_FIRST_LOCAL = bytes([1, 0, 0])


@dataclass(frozen=True)
class _String:
    """A string constant, which the compiled form stores only once."""

    text: bytes | None


@dataclass(frozen=True)
class _Aligned:
    """Bytes that must start at a multiple of four."""

    data: bytes


_Piece = int | bytes | _String | _Aligned


@dataclass(frozen=True)
class Prototype:
    """A function's code, in the order in which Lua writes it."""

    first_line: int
    number: int
    code: list[_Piece]
    upvalues: list[bytes]
    children: list[Prototype]
    debug: list[_Piece]


class Chunk:
    """`functions` holds each function by its number. The top level is 0."""

    def __init__(self, bytecode: bytes) -> None:
        reader = _Reader(bytecode)
        self._header = reader.take(_HEADER_BYTES)
        reader.function()
        self.functions = reader.functions

    def numbered(self) -> bytes:
        return _Writer(self._header).function(self.functions[0])

    def around(self, inner: Prototype) -> bytes:
        """With `inner` for its only function, every upvalue of which is this chunk's local."""
        inner = replace(inner, upvalues=[_FIRST_LOCAL] * len(inner.upvalues))
        return _Writer(self._header).function(replace(self.functions[0], children=[inner]))


class _Reader:
    """Takes a compiled chunk apart."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0
        self._strings: list[bytes | None] = [None]
        self._started = 0
        self.functions: dict[int, Prototype] = {}

    def take(self, size: int) -> bytes:
        self._position += size
        return self._data[self._position - size : self._position]

    def function(self) -> Prototype:
        number, self._started = self._started, self._started + 1
        first_line, _last_line = self._number(), self._number()
        code: list[_Piece] = [self.take(3), count := self._number(), self._aligned(4 * count)]
        code.append(count := self._number())
        for _ in range(count):
            code += self._constant()
        upvalues = [self.take(3) for _ in range(self._number())]
        children = [self.function() for _ in range(self._number())]
        prototype = Prototype(first_line, number, code, upvalues, children, self._debug())
        self.functions[number] = prototype
        return prototype

    def _constant(self) -> list[_Piece]:
        tag = self.take(1)
        if tag[0] == _INTEGER:
            return [tag, self._number()]
        if tag[0] == _FLOAT:
            return [tag, self.take(8)]
        return [tag, self._string()] if tag[0] in _STRINGS else [tag]

    def _debug(self) -> list[_Piece]:
        """The chunk's name, relative and absolute lines, locals, and the names of upvalues."""
        pieces: list[_Piece] = [self._string(), count := self._number(), self.take(count)]
        pieces.append(count := self._number())
        if count:
            pieces.append(self._aligned(8 * count))
        pieces.append(count := self._number())
        for _ in range(count):
            pieces += [self._string(), self._number(), self._number()]
        return [*pieces, count := self._number(), *(self._string() for _ in range(count))]

    def _number(self) -> int:
        value, byte = 0, 0x80
        while byte & 0x80:
            (byte,) = self.take(1)
            value = value << 7 | byte & 0x7F
        return value

    def _aligned(self, size: int) -> _Aligned:
        self.take(-self._position % 4)
        return _Aligned(self.take(size))

    def _string(self) -> _String:
        if size := self._number():
            self._strings.append(self.take(size))
            return _String(self._strings[-1])
        return _String(self._strings[self._number()])


class _Writer:
    """Puts a compiled chunk together."""

    def __init__(self, header: bytes) -> None:
        self._data = bytearray(header)
        self._strings: dict[bytes | None, int] = {None: 0}

    def function(self, prototype: Prototype) -> bytes:
        self._write(prototype)
        return bytes(self._data)

    def _write(self, *pieces: _Piece | Prototype) -> None:
        for piece in pieces:
            match piece:
                case bytes():
                    self._data += piece
                case int():
                    for shift in range((piece.bit_length() - 1) // 7 * 7, 0, -7):
                        self._data.append(piece >> shift & 0x7F | 0x80)
                    self._data.append(piece & 0x7F)
                case _Aligned(data):
                    self._data += bytes(-len(self._data) % 4) + data
                case _String(bytes() as text) if text not in self._strings:
                    self._strings[text] = len(self._strings)
                    self._write(len(text), text)
                case _String(text):
                    self._write(0, self._strings[text])
                case Prototype():
                    self._write(piece.first_line, piece.number, *piece.code)
                    self._write(len(piece.upvalues), *piece.upvalues)
                    self._write(len(piece.children), *piece.children, *piece.debug)
