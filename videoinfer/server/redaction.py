"""Secrets in a source's URL and params: shown as `***`, and kept where a change has `***`."""

import re
from collections import defaultdict, deque

from ..errors import SettingsError
from ..sources.names import quoted
from ..sources.spec import Params
from ..util.secret_params import REDACTED, may_be_secret
from ..util.urls import CAMERA_SCHEMES, Url, is_url, parse_url, redact, split_flags
from .errors import HttpError

_LOGIN = re.compile(r"(?<=://)(?:\*\*\*(:.*)?|([^:/?#]*):\*\*\*)@")
_KEY = re.compile(r"(?:(?<![a-z])[a-z]*(?:=|%3d)|.?)\Z", re.IGNORECASE)
_TYPED_BEHIND_STARS = re.compile(r"""\*\*\*[^&/?#_@%'"),.:]""")
_NOTHING_HIDDEN = (
    f"the URL has {REDACTED} where nothing is hidden: type it out, with %2A for a real *"
)


def redacted_params(params: Params) -> Params:
    return {
        name: REDACTED if may_be_secret(name, value) else value for name, value in params.items()
    }


def unredacted_params(params: Params, stored: Params) -> Params:
    for name, value in params.items():
        if value == REDACTED and name not in stored:
            raise SettingsError(f"the param {quoted(name)} has no value that {REDACTED} could keep")
        if value != REDACTED and REDACTED in str(value):
            raise SettingsError(
                f"the param {quoted(name)} has {REDACTED} in it: type all of it out"
            )
    return {name: stored[name] if value == REDACTED else value for name, value in params.items()}


def require_unredacted(url: str, params: Params) -> None:
    """Of a new source, which may have been copied from what the server shows of another."""
    if re.search(r"(?:://|[:=/])\*\*\*(?:[@&:/?#]|$)", url):
        raise SettingsError(_NOTHING_HIDDEN)
    unredacted_params({name: value for name, value in params.items() if value == REDACTED}, {})


def unredacted_url(url: str, stored: str) -> str:
    """`url`, with what each `***` hides in `stored`, which is a checked URL or a path.

    Raises:
        HttpError: A secret would reach another server, where the client could read it.
    """
    url = url.strip()
    if url == redact(stored):
        return stored
    if REDACTED not in url or not is_url(url):
        return url
    if not is_url(stored):
        raise SettingsError(_NOTHING_HIDDEN)
    old = _parsed(stored)
    user, colon, password = old.login.partition(":")
    keeps_secret = False
    if (login := _LOGIN.search(url)) and old.login:
        if login[1] in (None, f":{REDACTED}"):
            filled = old.login if login[2] in (None, REDACTED) else f"{login[2]}:{password}"
        else:
            filled = user + login[1]
        # A login that has no password is a token.
        keeps_secret = login[1] in (None, f":{REDACTED}") or not colon
        url = f"{url[: login.start()]}{filled}@{url[login.end() :]}"
    keeps_secret |= REDACTED in url
    url = _with_secrets(url, stored.replace(f"://{old.login}@", "://", 1))
    new = _parsed(url)
    is_less_safe = "unverified" in set(split_flags(url)[1]) - set(split_flags(stored)[1])
    is_elsewhere = (new.scheme, new.hosts) != (old.scheme, old.hosts) or is_less_safe
    if keeps_secret and is_elsewhere:
        raise HttpError(
            409,
            f"the stored password is not sent to {new.netloc}, by {new.scheme}"
            f"{' without checking its certificate' * is_less_safe}. "
            "Type the user and password out.",
        )
    return url


def _parsed(url: str) -> Url:
    return parse_url(split_flags(url)[0], CAMERA_SCHEMES)


def _with_secrets(url: str, stored: str) -> str:
    """Those of the path and query, each by the key before it, so that they may be reordered."""
    shown = redact(stored).split(REDACTED)
    hidden = re.fullmatch("(.*?)".join(map(re.escape, shown)), stored)
    secrets = defaultdict[str, deque[str]](deque)
    for before, secret in zip(shown, hidden.groups() if hidden else (), strict=False):
        secrets[_key(before)].append(secret)
    *pieces, end = url.split(REDACTED)
    if _TYPED_BEHIND_STARS.search(url):
        raise SettingsError(_NOTHING_HIDDEN)
    filled = ""
    for before in pieces:
        if not secrets[_key(before)]:
            raise SettingsError(_NOTHING_HIDDEN)
        filled += before + secrets[_key(before)].popleft()
    # A secret must not land where it would be shown, as a stream key does before `.m3u8`.
    if _LOGIN.sub("", redact(filled + end)) != _LOGIN.sub("", redact(url)):
        raise SettingsError(_NOTHING_HIDDEN)
    return filled + end


def _key(before: str) -> str:
    return "".join(_KEY.findall(before[-40:])[:1]).lower()
