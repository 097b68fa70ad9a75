"""The listening socket, and who may reach it. They are checked before anything slow is imported."""

import ipaddress
import os
import socket

from ..errors import SettingsError

# A client that takes nothing of what it is sent for so long loses its connection and its place.
_STALLED_MILLISECONDS = 60_000


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def checked_token(token: str | None) -> str | None:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise SettingsError("the token must be ASCII letters, digits and signs, without spaces")
    return token or None


def listen(host: str, port: int, *, has_token: bool) -> socket.socket:
    """Clients that connect wait until a `Web` serves it."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise SettingsError(f"--host takes an address of this machine, not {host!r}") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not has_token and not is_loopback(str(address[0])):
        raise SettingsError(
            f"other machines could reach {host}, so it needs a token: set VIDEOINFER_TOKEN"
        )
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise SettingsError(
            f"cannot listen on {host}, port {port}: {cause}. Choose another --port or --host."
        ) from None
    # Connections inherit these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_MILLISECONDS)
    return listener
