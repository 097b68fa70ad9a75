"""Tells which of a source's params hold secrets, and keeps those out of messages."""

import re
from collections.abc import Mapping

from .urls import hide_logins, redact

MASK = "***"
_SECRET_NAME = re.compile(r"pass|pw|pin|secret|token|key|auth|code|login|cred", re.IGNORECASE)
# A shorter value would match a line's number.
_MIN_SECRET_LENGTH = 4


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def without_secrets(message: str, params: Mapping[str, object]) -> str:
    """A script's error may quote any param."""
    secrets = (str(value) for name, value in params.items() if is_secret_name(name))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            message = message.replace(secret, MASK)
    return hide_logins(redact(message))
