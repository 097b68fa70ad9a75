"""Camera addresses: checking them, naming them, and keeping their passwords out of sight."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from urllib.parse import quote, unquote

from ..errors import SourceError

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https")
# FFmpeg cuts a URL short at 4096 bytes, and adds to it.
MAX_URL_LENGTH = 4000
_MAX_NAME_LENGTH = 80
_HIDDEN = "***"
_FLAGS = {"udp", "unverified"}

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_HOST = re.compile(r"(\[[0-9a-f:.]+(%[\w.-]+)?\]|[\w.-]+)(:\d*)?", re.IGNORECASE)
_NOT_A_USER = re.compile(r"(\[[0-9a-f:.]+\]|\d+(\.\d+){3}|localhost)(:\d+)?[/?]", re.IGNORECASE)
_LOGIN = re.compile(r"[^\s/:@]{1,256}:[^\s/@][^\s@]{0,256}@")
_ESCAPE = re.compile(r"%[0-9a-f]{2}", re.IGNORECASE)
_ADVICE = (
    "in a user name or password write @ as %40, / as %2F, ? as %3F, # as %23 and % as %25, "
    "and after the host write @ as %40"
)
# A password that was typed with spaces runs on to its @. A port is no such password.
_URL_IN_TEXT = re.compile(r"(?<=://)(?:[^\s/:@]{0,256}:(?!\d+\b)[^\n@]{0,256}@)?\S*")
# Cheap cameras put their settings in the path, and some join them with _ for want of &.
_SECRET = re.compile(
    r"(?P<key>(?:pass(?:wd|word|phrase|code)?|pwd?|psw|pswd|loginpas|token|key|secret|sig"
    r"|sign|signature|auth|authorization|credentials?|jwt|hmac|session(?:id)?|hdnts"
    r"|(?<![a-z])p)(?:=|%3d))"
    r"[^&]*?(?=&|_(?:channel|stream)=|['\")]?[,.:]?$)",
    re.IGNORECASE,
)
# A stream key is a bare part of the path. Unlike words, it keeps changing between kinds of sign.
_LONG_SEGMENT = re.compile(r"(?<=[^/]/)[\w-]{16,}(?![\w@-]|\.\w)", re.ASCII)
_KIND_CHANGE = re.compile(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[a-zA-Z])")
_MIN_KEY_CHANGES = 5
_USER = re.compile(r"(?<![a-z])(?:user(?:name)?|usr|loginuse)=[^&_]*", re.IGNORECASE)


def is_url(text: str) -> bool:
    """Whether it starts with any scheme and `://`, be that a supported one or not."""
    return bool(_SCHEME.match(text))


def is_mistyped_url(text: str) -> bool:
    return bool(_LOGIN.search(text) or re.match(r"(?i)\W*(rtsps?|rtmps?|https?)\W*(:|//)", text))


def hide_logins(text: str) -> str:
    """For a message that may quote a URL which was taken for a path."""
    return _LOGIN.sub(f"{_HIDDEN}@", text)


def check_url(url: str) -> str:
    """The URL as FFmpeg needs it. Errors never quote it, for its password may be anywhere."""
    if len(url) > MAX_URL_LENGTH:
        raise SourceError(f"a URL may have at most {MAX_URL_LENGTH} characters")
    url = url.strip()
    if not url.isprintable():
        raise SourceError("a URL may not hold line breaks or other control characters")
    start = _SCHEME.match(url)
    if not start or start[1].lower() not in SCHEMES:
        found = f", not {start[1]}://" if start else ""
        raise SourceError(f"a URL must start with one of {'://, '.join(SCHEMES)}://{found}")
    url, flags = split_flags(url)
    login, host, rest = _split(url[start.end() :])
    port = host.rpartition("]")[2].partition(":")[2]
    if not _HOST.fullmatch(host) or (port and not 0 < int(port) < 65536):
        raise SourceError(f"the URL needs a host, and any port must be from 1 to 65535; {_ADVICE}")
    # Any other # is taken to be part of a password in the path or query.
    rest = quote(rest, safe="!$%&'()*+,/:;=?@[]^{|}") + ("#" + ",".join(flags) if flags else "")
    checked = f"{start[1].lower()}://{_quote_login(login)}{host}{rest}"
    if len(checked) > MAX_URL_LENGTH:
        raise SourceError(f"a URL may have at most {MAX_URL_LENGTH} characters once quoted")
    return checked


def _split(address: str) -> tuple[str, str, str]:
    """The login, the host with its port, and the rest, of what follows `://`."""
    readings = []
    for at in [-1, *(match.start() for match in re.finditer("@", address))]:
        login, after = address[: max(at, 0)], address[at + 1 :]
        host = re.split(r"[/?#]", after, maxsplit=1)[0]
        user = login.partition(":")[0]
        cut_short = after.startswith("#", len(host))
        if _HOST.fullmatch(host) and not cut_short and not re.search(r"[/?#]", user):
            readings.append((login, host, after[len(host) :]))
            if _NOT_A_USER.match(after):
                break
    if len(readings) > 1:
        raise SourceError(f"it is unclear where the URL's password ends: {_ADVICE}")
    return readings[0] if readings else ("", "", "")


def _quote_login(login: str) -> str:
    parts = []
    for part in login.split(":", 1):
        if _ESCAPE.search(part):
            if re.search(r"[%@/?#]", _ESCAPE.sub("", part)):
                raise SourceError(f"the URL's password or user name is half quoted: {_ADVICE}")
            parts.append(quote(part, safe="%"))
        else:
            parts.append(quote(part, safe=""))
    return ":".join(parts) + "@" if login else ""


def redact(text: str) -> str:
    """The text with the credentials of every URL in it hidden. In doubt, it hides too much."""
    return _URL_IN_TEXT.sub(lambda match: _redact_address(match[0]), text)


def _without_keys(address: str, stand_in: Callable[[str], str]) -> str:
    def replace(segment: re.Match[str]) -> str:
        is_key = len(_KIND_CHANGE.findall(segment[0])) >= _MIN_KEY_CHANGES
        return stand_in(segment[0]) if is_key else segment[0]

    return _LONG_SEGMENT.sub(replace, address)


def _short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _redact_address(address: str) -> str:
    address = _SECRET.sub(rf"\g<key>{_HIDDEN}", address)
    # One URL may carry another, quoted or not, as a relay's does.
    address = re.sub(r"(?i)(?<=%3A%2F%2F)[^&]{0,1024}(?=%40)", _HIDDEN, address)
    return _without_keys("://".join(map(_hide_login, address.split("://"))), lambda _: _HIDDEN)


def _hide_login(address: str) -> str:
    if _NOT_A_USER.match(address) or re.match(r"[^:@]*[/?#]", address):
        return address
    if "@" in address:
        return f"{_HIDDEN}@{address.rpartition('@')[2]}"
    # What follows a colon and is no port is a password whose host was left out.
    return _HIDDEN if re.match(r"[^:\[]*:(?!\d*(?:[/?#]|\W*$)|\d+,)", address) else address


def credentials(url: str) -> tuple[str, ...]:
    """Of a checked URL: its login, and the secrets in its path and query."""
    address = split_flags(url)[0].partition("://")[2]
    logins = re.findall(r"^[^/?#]*@", address)
    return *logins, *(secret[0] for secret in _SECRET.finditer(address, len("".join(logins))))


def split_flags(url: str) -> tuple[str, list[str]]:
    """The URL without an ending such as `#udp` or `#udp,unverified`, and the words of that."""
    address, mark, fragment = url.rpartition("#")
    flags = fragment.lower().split(",")
    return (address, flags) if mark and set(flags) <= _FLAGS else (url, [])


def url_name(url: str) -> str:
    """A short name for a checked URL, fit for a file, with neither user nor password."""
    address = split_flags(url)[0].partition("://")[2]
    login = re.match(r"[^/?#]*@", address)
    address = _redact_address(_without_keys(address[login.end() if login else 0 :], _short_digest))
    words = unquote(_USER.sub("", _SECRET.sub("", address)))
    name = re.sub(r"[\W_]{2,}|[^\w.]", "-", words).strip("-._")
    if len(name.encode()) <= _MAX_NAME_LENGTH:
        return name
    return f"{name.encode()[: _MAX_NAME_LENGTH - 9].decode(errors='ignore')}-{_short_digest(name)}"
