"""Secrets in a source's URL and params: shown as `***`, and kept where a change has `***`."""

import re
from collections import defaultdict, deque

from ..errors import SettingsError
from ..sources.names import quoted
from ..sources.spec import Params
from ..util.secret_params import MASK, is_secret_name
from ..util.urls import CAMERA_SCHEMES, Url, is_url, parse_url, redact, split_flags
from .errors import HttpError

# Any other text may be a password, and a longer number a PIN.
_HARMLESS = re.compile(r"true|false|yes|no|on|off|-?\d{1,3}([.,]\d{1,3})?|", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)(?:\*\*\*(:.*)?|([^:/?#]*):\*\*\*)@")
_KEY = re.compile(r"(?:(?<![a-z])[a-z]*(?:=|%3d)|.?)\Z", re.IGNORECASE)
_TYPED_BEHIND_MASK = re.compile(r"""\*\*\*[^&/?#_@%'"),.:]""")
_STRAY_MASK = f"the URL has {MASK} where nothing is hidden: type it out, with %2A for a real *"


def masked_params(params: Params) -> Params:
    return {
        name: value if _HARMLESS.fullmatch(str(value)) and not is_secret_name(name) else MASK
        for name, value in params.items()
    }


def unmasked_params(params: Params, stored: Params) -> Params:
    for name, value in params.items():
        if value == MASK and name not in stored:
            raise SettingsError(f"the param {quoted(name)} has no value that {MASK} could keep")
        if value != MASK and MASK in str(value):
            raise SettingsError(f"the param {quoted(name)} has {MASK} in it: type all of it out")
    return {name: stored[name] if value == MASK else value for name, value in params.items()}


def require_unmasked(url: str, params: Params) -> None:
    """Of a new source, which may have been copied from what the server shows of another."""
    if re.search(r"(?:://|[:=/])\*\*\*(?:[@&:/?#]|$)", url):
        raise SettingsError(_STRAY_MASK)
    unmasked_params({name: MASK for name in params if params[name] == MASK}, {})


def unmasked_url(url: str, stored: str, *, to_any_host: bool) -> str:
    """`url`, with what each `***` hides in `stored`, which is a checked URL or a path.

    Args:
        to_any_host: Otherwise, a secret that would reach another server is an HttpError 409.
    """
    url = url.strip()
    if url == redact(stored):
        return stored
    if MASK not in url or not is_url(url):
        return url
    if not is_url(stored):
        raise SettingsError(_STRAY_MASK)
    old = _parsed(stored)
    user, colon, password = old.login.partition(":")
    keeps_secret = False
    if (login := _LOGIN.search(url)) and old.login:
        if login[1] in (None, f":{MASK}"):
            filled = old.login if login[2] in (None, MASK) else f"{login[2]}:{password}"
        else:
            filled = user + login[1]
        # A login that has no password is a token.
        keeps_secret = login[1] in (None, f":{MASK}") or not colon
        url = f"{url[: login.start()]}{filled}@{url[login.end() :]}"
    keeps_secret |= MASK in url
    url = _with_secrets(url, stored.replace(f"://{old.login}@", "://", 1))
    new = _parsed(url)
    is_less_safe = "unverified" in set(split_flags(url)[1]) - set(split_flags(stored)[1])
    is_elsewhere = (new.scheme, new.hosts) != (old.scheme, old.hosts) or is_less_safe
    if keeps_secret and is_elsewhere and not to_any_host:
        raise HttpError(
            409,
            f"this would send the stored password to {new.netloc}, by {new.scheme}"
            f"{' without checking its certificate' * is_less_safe}. "
            'Type it out, or add "send_password": true.',
        )
    return url


def _parsed(url: str) -> Url:
    return parse_url(split_flags(url)[0], CAMERA_SCHEMES)


def _with_secrets(url: str, stored: str) -> str:
    """Those of the path and query, each by the key before it, so that they may be reordered."""
    shown = redact(stored).split(MASK)
    hidden = re.fullmatch("(.*?)".join(map(re.escape, shown)), stored)
    secrets = defaultdict[str, deque[str]](deque)
    for before, secret in zip(shown, hidden.groups() if hidden else (), strict=False):
        secrets[_key(before)].append(secret)
    *pieces, end = url.split(MASK)
    if _TYPED_BEHIND_MASK.search(url):
        raise SettingsError(_STRAY_MASK)
    filled = ""
    for before in pieces:
        if not secrets[_key(before)]:
            raise SettingsError(_STRAY_MASK)
        filled += before + secrets[_key(before)].popleft()
    # A secret must not land where it would be shown, as a stream key does before `.m3u8`.
    if _LOGIN.sub("", redact(filled + end)) != _LOGIN.sub("", redact(url)):
        raise SettingsError(_STRAY_MASK)
    return filled + end


def _key(before: str) -> str:
    return "".join(_KEY.findall(before[-40:])[:1]).lower()
