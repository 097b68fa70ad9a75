"""URLs of cameras, video servers and brokers: parsing, naming, and hiding their passwords.

No error here quotes a URL, since a password may be anywhere in one that is mistyped.
"""

import hashlib
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from ..errors import SourceError

CAMERA_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https")
# FFmpeg cuts a URL short at 4096 bytes, and adds to it.
MAX_URL_LENGTH = 4000
_MAX_NAME_LENGTH = 80
_HIDDEN = "***"
_FLAGS = {"udp", "unverified"}

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_HOST = re.compile(
    r"(\[[0-9a-f:.]+(%[\w.-]+)?\]|[\w-]{1,63}(\.[\w-]{1,63})*\.?)(:\d*)?", re.IGNORECASE
)
_NOT_A_USER = re.compile(r"(\[[0-9a-f:.]+\]|\d+(\.\d+){3}|localhost)(:\d+)?[/?]", re.IGNORECASE)
_LOGIN = re.compile(r"[^\s/:@]{1,256}:[^\s/@][^\s@]{0,256}@")
_HUB_NAME = re.compile(r"['\"(]?hf:[\w.-]+/[\w./:-]*@")
_ESCAPE = re.compile(r"%[0-9a-f]{2}", re.IGNORECASE)
ESCAPING_ADVICE = (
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
# A stream key is a bare path segment. Unlike words, it keeps switching between digits and cases.
_LONG_SEGMENT = re.compile(r"(?<=[^/]/)[\w-]{16,}(?![\w@-]|\.\w)", re.ASCII)
_KIND_CHANGE = re.compile(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[a-zA-Z])")
_MIN_KEY_CHANGES = 5
_USER = re.compile(r"(?<![a-z])(?:user(?:name)?|usr|loginuse)=[^&_]*", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class Url:
    """A URL in its parts.

    Attributes:
        scheme: In lower case.
        login: `user:password`, percent-encoded, or empty.
        netloc: The hosts and ports, in their original case.
        hosts: Each host in lower case, without an IPv6 address's brackets, and its port if stated.
        rest: The path and query, as typed. A `#` is an ordinary character there.
    """

    scheme: str
    login: str
    netloc: str
    hosts: tuple[tuple[str, int | None], ...]
    rest: str


def is_url(text: str) -> bool:
    """Whether it starts with any scheme and `://`, be that a supported one or not."""
    return bool(_SCHEME.match(text))


def is_mistyped_url(text: str) -> bool:
    return bool(_LOGIN.search(text) or re.match(r"(?i)\W*(rtsps?|rtmps?|https?)\W*(:|//)", text))


def hide_logins(text: str) -> str:
    """For a message that may quote a URL which was taken for a path. `hf:org/repo@v1` is none."""

    def hidden(login: re.Match[str]) -> str:
        is_model = _HUB_NAME.fullmatch(login[0]) and not text.endswith("/", 0, login.start())
        return login[0] if is_model else f"{_HIDDEN}@"

    return _LOGIN.sub(hidden, text)


def hide_tokens(text: str) -> str:
    """For a message that ends by quoting a script. All of a webhook's path may be a secret."""
    return re.sub(r"(?is)(://|\b(?:bearer|basic) ).*", rf"\1{_HIDDEN}'", text)


def file_url_path(text: str) -> str | None:
    """The path in a `file://` URL, or None for any other text."""
    if text[:7].lower() != "file://":
        return None
    host, slash, path = text[7:].partition("/")
    if not slash or host.lower() not in ("", "localhost"):
        raise SourceError("a file URL has three slashes, as in file:///videos/a.mp4")
    return unquote(slash + path, errors="surrogateescape")


def parse_url(url: str, schemes: Collection[str], *, is_broker: bool = False) -> Url:
    """A login may be typed without escapes wherever the URL can be read in only one way.

    Args:
        is_broker: Accept several hosts, separated by commas, and a raw @ beside escapes.
    """
    if len(url) > MAX_URL_LENGTH:
        raise SourceError(f"a URL may have at most {MAX_URL_LENGTH} characters")
    url = url.strip()
    if not url.isprintable():
        raise SourceError("a URL may not hold line breaks or other control characters")
    start = _SCHEME.match(url)
    if not start or start[1].lower() not in schemes:
        found = f", not {start[1]}://" if start else ""
        raise SourceError(f"a URL must start with one of {'://, '.join(schemes)}://{found}")
    login, hosts, rest = _split_login(url[start.end() :], many_hosts=is_broker)
    login = _quote_login(login, "[%/?#]" if is_broker else "[%@/?#]")
    # urllib's error is not chained, since it quotes a port, which may be a password.
    with suppress(ValueError):
        parts = [urlsplit(f"//{host}") for host in hosts]
        if parts and all(part.port != 0 for part in parts):
            addresses = tuple((part.hostname or "", part.port) for part in parts)
            return Url(start[1].lower(), login, ",".join(hosts), addresses, rest)
    raise SourceError(
        f"the URL needs a host, and any port must be from 1 to 65535; {ESCAPING_ADVICE}"
    )


def check_url(url: str, schemes: Collection[str] = CAMERA_SCHEMES) -> str:
    """The URL as FFmpeg needs it, followed by any flags. Raises SourceError."""
    url, flags = split_flags(url.strip())
    parts = parse_url(url, schemes)
    login = f"{parts.login}@" if parts.login else ""
    # Any other # is taken to be part of a password in the path or query.
    rest = quote(parts.rest, safe="!$%&'()*+,/:;=?@[]^{|}")
    checked = f"{parts.scheme}://{login}{parts.netloc}{rest}{'#' * bool(flags)}{','.join(flags)}"
    if len(checked) > MAX_URL_LENGTH:
        raise SourceError(f"a URL may have at most {MAX_URL_LENGTH} characters once quoted")
    return checked


def _split_login(address: str, many_hosts: bool) -> tuple[str, list[str], str]:
    """The login, the hosts and the rest of what follows `://`, or no hosts if there are none.

    `urlsplit` would end a password at its first /, ? or #, so each @ is tried as its end.
    """
    readings = []
    for at in [-1, *(match.start() for match in re.finditer("@", address))]:
        login, after = address[: max(at, 0)], address[at + 1 :]
        netloc = re.split(r"[/?#]", after, maxsplit=1)[0]
        hosts, rest = re.split(" *, *", netloc) if many_hosts else [netloc], after[len(netloc) :]
        user = login.partition(":")[0]
        if all(map(_HOST.fullmatch, hosts)) and rest[:1] != "#" and not re.search("[/?#]", user):
            readings.append((login, hosts, rest))
            if _NOT_A_USER.match(after):
                break
    if len(readings) > 1:
        raise SourceError(f"it is unclear where the URL's password ends: {ESCAPING_ADVICE}")
    return readings[0] if readings else ("", [], "")


def _quote_login(login: str, needs_escape: str) -> str:
    parts = login.split(":", 1)
    if any(_ESCAPE.search(p) and re.search(needs_escape, _ESCAPE.sub("", p)) for p in parts):
        raise SourceError(f"the URL's password or user name is half quoted: {ESCAPING_ADVICE}")
    return ":".join(quote(part, safe="%" if _ESCAPE.search(part) else "") for part in parts)


def redact(text: str) -> str:
    """The text with the credentials of every URL in it hidden. In doubt, it hides too much."""
    return _URL_IN_TEXT.sub(lambda match: _redact_address(match[0]), text)


def _without_keys(address: str, substitute: Callable[[str], str]) -> str:
    def replace(segment: re.Match[str]) -> str:
        is_key = len(_KIND_CHANGE.findall(segment[0])) >= _MIN_KEY_CHANGES
        return substitute(segment[0]) if is_key else segment[0]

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
