"""The options of `publish`, from its URL and its table. No message here quotes a password."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote, urlencode

import msgspec
from msgspec import Meta

from ...errors import SettingsError
from ...util.options import parse_options, unknown
from ...util.urls import MAX_URL_LENGTH, redact

SOURCE = "{source}"
KAFKA_TOPIC_LENGTH = 249
# Characters for which an MQTT broker may close the connection, as the inside of a regex class.
NOT_IN_MQTT_TOPICS = r"+#\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef" + "".join(
    rf"\U{plane:04x}fffe\U{plane:04x}ffff" for plane in range(17)
)
NOT_IN_KAFKA_TOPICS = r"^A-Za-z0-9._\-"

_PORTS = {"mqtt": 1883, "mqtts": 8883, "kafka": 9092}
_URL = re.compile(r"(?i:(mqtts?|kafka))://(?:([^/?#]*)@)?([^/?#]*)/?([^?]*)\??(.*)")
_BROKER = re.compile(r"(\[[0-9a-f:.]+\]|[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)(?::([0-9]{1,5}))?")
_QUOTING = "in a user name or password write / as %2F, ? as %3F and # as %23"
_ONLY_FOR = {
    "qos": ("mqtt", "mqtts"),
    "ca": ("mqtts", "kafka"),
    "tls": ("kafka",),
    "sasl": ("kafka",),
}


@dataclass(frozen=True)
class Login:
    user: str = field(repr=False)
    password: str = field(repr=False)


class _Choices(msgspec.Struct, frozen=True, kw_only=True):
    """What may stand in the table or in the URL's query."""

    only: Literal["all", "events"] = "all"
    format: Literal["videoinfer", "dlstreamer"] = "videoinfer"
    queue: Annotated[int, Meta(ge=1, le=1_000_000)] = 256
    qos: Annotated[int, Meta(ge=0, le=1)] = 1
    ca: Annotated[str, Meta(pattern=r"^[^\0]+$")] | None = None
    tls: bool = False
    sasl: Literal["plain", "scram-sha-256", "scram-sha-512"] = "plain"


class PublishOptions(_Choices, frozen=True, kw_only=True):
    """Made by `publish_options`. Two ways of writing the same thing give equal options."""

    scheme: str
    brokers: tuple[tuple[str, int], ...]
    topic: str
    login: Login | None = None

    @property
    def name(self) -> str:
        """A URL that says all but the login."""
        choices = self.shown()
        url = choices.pop("url")
        return f"{url}?{urlencode(choices, safe='/')}" if choices else str(url)

    def shown(self) -> dict[str, Any]:
        """The URL with its login hidden, and the options that are not at their defaults."""
        brokers = ",".join(f"{host}:{port}" for host, port in self.brokers)
        url = f"{self.scheme}://{'***@' if self.login else ''}{brokers}/{self.topic}"
        return {"url": redact(url)} | {
            choice.name: getattr(self, choice.name)
            for choice in msgspec.structs.fields(_Choices)
            if getattr(self, choice.name) != choice.default
        }


def publish_options(values: Mapping[str, Any], origin: str) -> PublishOptions:
    """From `url` and any other options. Raises SettingsError, starting with `origin`."""
    given = {key: value for key, value in values.items() if value is not None}
    try:
        _check_names(given, ["url", *_Choices.__struct_fields__])
        scheme, login, brokers, path, query = _split(given.pop("url", None))
        address: dict[str, Any] = {
            "scheme": scheme,
            "brokers": _brokers(scheme, brokers),
            "topic": _topic(scheme, _unquoted(path)),
            "login": _login(scheme, login),
        }
        for key, value in _query(query):
            if given.setdefault(key, value) != value:
                raise SettingsError(f"{key} is given twice, with different values")
        _check_fit(scheme, given, has_login=bool(login))
    except SettingsError as error:
        raise SettingsError(f"{origin}: {error}") from None
    if isinstance(given.get("ca"), os.PathLike):
        given["ca"] = os.fspath(given["ca"])
    choices = msgspec.structs.asdict(parse_options(_Choices, given, origin))
    if ca := choices["ca"]:
        if not os.access(ca, os.R_OK):
            raise SettingsError(f"{origin}: ca: there is no file {ca} that can be read")
        choices |= {"ca": str(Path(ca).absolute()), "tls": scheme == "kafka"}
    return PublishOptions(**choices | address)


def _check_names(given: Mapping[str, Any], known: list[str]) -> None:
    for key in given:
        if key not in known:
            raise SettingsError(unknown("option", key, known))


def _split(url: object) -> tuple[str, str, str, str, str]:
    if not isinstance(url, str):
        raise SettingsError('it needs a url, such as "mqtt://host:1883/videoinfer/{source}"')
    url = url.strip()
    if len(url) > MAX_URL_LENGTH or not url.isprintable():
        raise SettingsError(f"the url must be one line of at most {MAX_URL_LENGTH} characters")
    if not (parts := _URL.fullmatch(url)):
        raise SettingsError("the url must start with mqtt://, mqtts:// or kafka://")
    scheme, login, brokers, path, query = parts.groups("")
    if "@" in path + query:
        raise SettingsError(
            f"it is unclear where the url's password ends: {_QUOTING}, "
            "and after the host write @ as %40"
        )
    return scheme.lower(), login, brokers, path, query


def _unquoted(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        raise SettingsError("the url's % escapes are not UTF-8; write a % itself as %25") from None


def _brokers(scheme: str, text: str) -> tuple[tuple[str, int], ...]:
    brokers = []
    for part in text.lower().split(","):
        broker = _BROKER.fullmatch(part.strip())
        if not broker or not 0 < (port := int(broker[2] or _PORTS[scheme])) < 65536:
            raise SettingsError("the url needs a host, and any port must be from 1 to 65535")
        brokers.append((broker[1], port))
    if len(brokers) > 1 and scheme != "kafka":
        raise SettingsError("an MQTT url names one broker; call publish once for each")
    return tuple(brokers)


def _login(scheme: str, text: str) -> Login | None:
    if not text:
        return None
    user, _, password = text.partition(":")
    login = Login(_unquoted(user), _unquoted(password))
    if not user or "\0" in login.user + login.password:
        raise SettingsError("the url's login must be user:password")
    if scheme == "kafka" and not password:
        raise SettingsError("Kafka needs a password with the user: kafka://user:password@host")
    return login


def _topic(scheme: str, topic: str) -> str:
    if not topic:
        return "videoinfer" if scheme == "kafka" else f"videoinfer/{SOURCE}"
    if scheme == "kafka":
        topic = topic.removesuffix("/")
    fixed = topic.replace(SOURCE, "x")
    if re.search("[{}]", fixed):
        raise SettingsError(f"only {SOURCE} may stand in braces in a topic")
    if scheme != "kafka":
        if found := re.search(f"[{NOT_IN_MQTT_TOPICS}]", fixed):
            raise SettingsError(f"an MQTT topic to publish to cannot hold {found[0]!r}")
    elif (
        re.search(f"[{NOT_IN_KAFKA_TOPICS}]", fixed)
        or len(fixed) > KAFKA_TOPIC_LENGTH
        or fixed in ("", ".", "..")
    ):
        raise SettingsError(
            f"a Kafka topic has up to {KAFKA_TOPIC_LENGTH} ASCII letters, digits, '.', '_' and '-'"
        )
    return topic


def _query(query: str) -> list[tuple[str, Any]]:
    pairs: list[tuple[str, Any]] = []
    for pair in filter(None, query.split("&")):
        key, _, text = map(_unquoted, pair.partition("="))
        _check_names({key: text}, list(_Choices.__struct_fields__))
        if key in ("queue", "qos") and re.fullmatch(r"-?[0-9]{1,18}", text):
            pairs.append((key, int(text)))
        elif key == "tls":
            pairs.append((key, {"true": True, "false": False}.get(text.lower(), text)))
        else:
            pairs.append((key, text))
    return pairs


def _check_fit(scheme: str, given: Mapping[str, Any], has_login: bool) -> None:
    for key, schemes in _ONLY_FOR.items():
        if key in given and scheme not in schemes:
            hint = "; MQTT over TLS is mqtts://" if key in ("ca", "tls") else ""
            raise SettingsError(f"{key} is for {':// and '.join(schemes)}://{hint}")
    if "sasl" in given and not has_login:
        raise SettingsError("sasl needs a login: kafka://user:password@host")
    if "ca" in given and given.get("tls") is False:
        raise SettingsError("ca is for TLS, but tls is false")
