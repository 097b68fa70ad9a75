"""The wrapping of a rule's saved state, which every later release must be able to open."""

from __future__ import annotations

import zlib
from typing import TypeVar

import msgspec

from .rules import UnreadableState

FORMAT = 1

Content = TypeVar("Content")


class _Wrapping(msgspec.Struct):
    format: int
    language: str
    crc32: int
    content: bytes


def wrap(language: str, content: object) -> bytes:
    body = msgspec.msgpack.encode(content)
    return msgspec.msgpack.encode(_Wrapping(FORMAT, language, zlib.crc32(body), body))


def unwrap(language: str, saved: bytes, schema: type[Content]) -> Content:
    try:
        wrapping = msgspec.msgpack.decode(saved, type=_Wrapping)
        if wrapping.format != FORMAT:
            raise UnreadableState(
                f"a rule's saved state has format {wrapping.format}, and this release of "
                f"videoinfer reads format {FORMAT}"
            )
        if wrapping.language != language:
            raise UnreadableState(f"the saved state is not that of a {language} rule")
        if wrapping.crc32 != zlib.crc32(wrapping.content):
            raise damaged("its checksum is wrong")
        return msgspec.msgpack.decode(wrapping.content, type=schema)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise damaged(error) from None


def damaged(cause: object) -> UnreadableState:
    return UnreadableState(f"a rule's saved state is damaged: {cause}")
