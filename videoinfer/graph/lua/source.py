"""Reading and compiling. Each source gets a runtime, so text is compiled only once."""

import functools
import hashlib
import re
import unicodedata
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from lupa.lua55 import LuaRuntime  # type: ignore[import-untyped]

from ...errors import SettingsError
from ...util.pinned_files import read_pinned
from ...util.urls import hide_tokens
from .bytecode import Chunk

_MAX_SCRIPT_BYTES = 2**20
# Lua shortens long chunk names in its messages, so the file's name is put in afterwards.
_CHUNK_NAME = b"=script"
_POSITION = re.compile(r"script:(\d+): |\?:\S+: ")
_COMPILE = b"""
local text, name, strip = ...
local chunk, message = load(text, name, "t")
return chunk and string.dump(chunk, strip), message
"""
# Only for text that compiles.
_TOKEN = re.compile(
    r"""(?P<comment> --\[(?P<a>=*)\[.*?\](?P=a)\] | --[^\n]* )
    | \[(?P<b>=*)\[.*?\](?P=b)\] | "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' | \w+ | \.+ | \S""",
    re.DOTALL | re.VERBOSE,
)
_MAKER = b"local variable; return function() return variable end"


@dataclass(frozen=True)
class ScriptText:
    """A script as it was read, and compiled."""

    name: str
    text: str
    fingerprint: str
    bytecode: bytes
    chunk: Chunk

    def maker(self, number: int) -> bytes:
        """A chunk that gives a new closure of the script's function with this number, when run."""
        return _maker().around(self.chunk.functions[number])


def read_script(path: Path) -> ScriptText:
    try:
        data = read_pinned(path, _MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"cannot read the script {path}: {error.strerror}") from None
    if len(data) > _MAX_SCRIPT_BYTES:
        raise SettingsError(f"{path} is over 1 MiB, too large for a Lua script")
    if b"\0" in data:
        raise SettingsError(f"{path.name}:1: this is UTF-16 or not text; save the script as UTF-8")
    try:
        text = re.sub(r"\r\n?", "\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{path.name}:{line}: not UTF-8; save the script as UTF-8") from None
    bytecode, message = _compile(text.encode(), strip=False)
    if bytecode is None:
        line, cause = split_position(message.decode(errors="replace"), 1)
        cause = hide_tokens(cause)
        if "headers" in text:
            # Any string may then be a webhook's token.
            cause = re.sub(r"""(?s)near '["'].*""", "near a string", cause)
        raise SettingsError(f"{path.name}:{line}: {cause}{_stray_character(cause, text, line)}")
    chunk = Chunk(bytecode)
    return ScriptText(path.name, text, _fingerprint(text), chunk.numbered(), chunk)


@functools.cache
def host_chunk(name: str) -> bytes:
    """One of our own Lua files, without lines: that is how they tell the script's calls apart."""
    bytecode, message = _compile((resources.files(__package__) / name).read_bytes(), strip=True)
    assert bytecode, message
    return bytecode


def split_position(message: str, line: int) -> tuple[int, str]:
    """The line that one of Lua's messages starts with, or else `line`, and the rest of it."""
    if position := _POSITION.match(message):
        return int(position[1] or line), message[position.end() :]
    return line, message


def _fingerprint(text: str) -> str:
    """Checkpoints hold it, so it must stay the same from release to release."""
    tokens = (token[0] for token in _TOKEN.finditer(text) if not token["comment"])
    return hashlib.sha256(" ".join(tokens).encode()).hexdigest()


@functools.cache
def _maker() -> Chunk:
    bytecode, message = _compile(_MAKER, strip=True)
    assert bytecode, message
    return Chunk(bytecode)


def _compile(text: bytes, *, strip: bool) -> tuple[bytes | None, bytes]:
    bytecode, message = LuaRuntime(encoding=None).execute(_COMPILE, text, _CHUNK_NAME, strip)
    return bytecode, message


def _stray_character(cause: str, text: str, line: int) -> str:
    """Names the curly quote or no-break space of which Lua shows only the first byte."""
    if byte := re.search(r"near '<\\(\d+)>'", cause):
        for character in text.split("\n")[line - 1]:
            if character.encode()[0] == int(byte[1]):
                return f" (the line has a {unicodedata.name(character, 'control character')})"
    return ""
