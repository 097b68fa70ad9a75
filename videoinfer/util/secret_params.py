"""Tells which of a source's params may hold secrets, and keeps those out of answers and errors."""

import re
from collections.abc import Mapping

from .urls import is_url

REDACTED = "***"
_SECRET_NAME = re.compile(
    r"pass(?!age|enger)|pw|psw|(?<![a-z])pin|pin$|secret|token|key(?!point|frame)|auth|code|login"
    r"|cred|bearer|jwt|hook|session|signature",
    re.IGNORECASE,
)
# A word, a short number, or a tag such as cam12. Passwords and keys are longer, or mix more.
_PLAIN_PIECE = re.compile(r"[^\W\d_]{0,19}|\d{1,5}|[^\W\d_]{1,4}\d{1,3}|\d{1,4}[^\W\d_]{1,2}")
_SEPARATOR = re.compile(r"[\s,;./_()'-]|(?<=\d)[:x](?=\d)")
# A shorter value would match a line's number.
_MIN_SECRET_LENGTH = 4


def may_be_secret(name: str, value: object) -> bool:
    """False only for plain words and numbers, under a name that does not look secret."""
    if _SECRET_NAME.search(name):
        return True
    return not isinstance(value, float) and not all(map(_is_plain, _SEPARATOR.split(str(value))))


def _is_plain(piece: str) -> bool:
    has_one_case = piece[1:] in (piece[1:].lower(), piece[1:].upper())
    return has_one_case and bool(_PLAIN_PIECE.fullmatch(piece))


def without_secrets(message: str, params: Mapping[str, object]) -> str:
    """A script's error may quote any param. One that only looks odd stays: it may be the cause."""
    values = ((name, str(value)) for name, value in params.items())
    secrets = (value for name, value in values if _SECRET_NAME.search(name) or is_url(value))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            message = message.replace(secret, REDACTED)
    return message
