"""The options of `publish`, and the table of URL schemes. No message here quotes a password."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import quote, unquote, urlencode

import msgspec
from msgspec import Meta

from ...errors import SettingsError, SourceError
from ...util.options import check_names, parse_options
from ...util.urls import ESCAPING_ADVICE, Url, parse_url, redact

SOURCE = "{source}"
_KAFKA_TOPIC_LENGTH = 249
# Characters for which an MQTT broker may close the connection, as the inside of a regex class.
_NOT_IN_MQTT_TOPICS = r"+#\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef" + "".join(
    rf"\U{plane:04x}fffe\U{plane:04x}ffff" for plane in range(17)
)
_NOT_IN_KAFKA_TOPICS = r"^A-Za-z0-9._\-"
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_RESERVED_HEADERS = "content-length", "transfer-encoding", "connection"


def _check_mqtt_topic(topic: str) -> str:
    if found := re.search(f"[{_NOT_IN_MQTT_TOPICS}]", topic):
        raise SettingsError(f"an MQTT topic to publish to cannot hold {found[0]!r}")
    return topic or f"videoinfer/{SOURCE}"


def _check_kafka_topic(topic: str) -> str:
    topic = topic.removesuffix("/") if topic else "videoinfer"
    fixed = topic.replace(SOURCE, "x")
    is_unfit = len(fixed) > _KAFKA_TOPIC_LENGTH or re.search(f"[{_NOT_IN_KAFKA_TOPICS}]", fixed)
    if is_unfit or fixed in ("", ".", ".."):
        raise SettingsError(
            f"a Kafka topic has up to {_KAFKA_TOPIC_LENGTH} ASCII letters, digits, '.', '_' and '-'"
        )
    return topic


@dataclass(frozen=True)
class Scheme:
    """One kind of `publish` URL: the transport that serves it, and what it accepts.

    Attributes:
        transport: `module:Class` of a `Transport`. It is imported when a publisher is opened, and
            the extra that installs its library has the module's name.
        port: The default.
        options: Those that it takes of the options that only some schemes have.
        check_topic: Gives the topic for the URL's path, or raises SettingsError.
    """

    transport: str
    port: int
    options: tuple[str, ...] = ()
    check_topic: Callable[[str], str] = str
    many_brokers: bool = False

    @property
    def is_webhook(self) -> bool:
        """Its path and query are the receiver's own, so options follow a `#`."""
        return "headers" in self.options


SCHEMES = {
    "mqtt": Scheme(".mqtt:MqttTransport", 1883, ("qos",), _check_mqtt_topic),
    "mqtts": Scheme(".mqtt:MqttTransport", 8883, ("qos", "ca"), _check_mqtt_topic),
    "kafka": Scheme(".kafka:KafkaTransport", 9092, ("ca", "tls", "sasl"), _check_kafka_topic, True),
    "http": Scheme(".webhook:WebhookTransport", 80, ("headers",)),
    "https": Scheme(".webhook:WebhookTransport", 443, ("headers", "ca")),
}


@dataclass(frozen=True)
class BrokerLogin:
    """A user name and password, which no `repr` shows."""

    user: str = field(repr=False)
    password: str = field(repr=False)


@dataclass(frozen=True)
class WebhookRequest:
    """A webhook's path with its query, and its headers. Any may be a secret."""

    target: str = field(repr=False)
    headers: tuple[tuple[str, str], ...] = field(repr=False)


class _Choices(msgspec.Struct, frozen=True, kw_only=True):
    """The options that may be given in the table or in the URL."""

    ONE_OR_MORE: ClassVar = ("events",)

    only: Literal["all", "events"] = "all"
    events: Annotated[tuple[Annotated[str, Meta(min_length=1)], ...], Meta(min_length=1)] | None = (
        None
    )
    format: Literal["videoinfer", "dlstreamer"] = "videoinfer"
    queue: Annotated[int, Meta(ge=1, le=1_000_000)] = 256
    qos: Annotated[int, Meta(ge=0, le=1)] = 1
    ca: Annotated[str, Meta(pattern=r"^[^\0]+$")] | None = None
    tls: bool = False
    sasl: Literal["plain", "scram-sha-256", "scram-sha-512"] = "plain"


class PublishOptions(_Choices, frozen=True, kw_only=True):
    """Where and what to publish. Two ways of writing the same thing give equal options."""

    scheme: str
    brokers: tuple[tuple[str, int], ...]
    topic: str
    login: BrokerLogin | None = None
    request: WebhookRequest | None = None

    @property
    def name(self) -> str:
        """A URL that says all but the secrets."""
        choices = self.shown()
        url, mark = choices.pop("url"), "#" if self.request else "?"
        if self.events:
            choices["events"] = ",".join(self.events)
        return f"{url}{mark}{urlencode(choices, safe='/,')}" if choices else str(url)

    def shown(self) -> dict[str, Any]:
        """The URL with its secrets hidden, and the options that are not at their defaults."""
        brokers = ",".join(f"{host}:{port}" for host, port in self.brokers)
        path = "***" * (self.request.target != "/") if self.request else self.topic
        url = f"{self.scheme}://{'***@' if self.login else ''}{brokers}/{path}"
        return {"url": redact(url)} | {
            choice.name: getattr(self, choice.name)
            for choice in msgspec.structs.fields(_Choices)
            if getattr(self, choice.name) != choice.default
            and not (choice.name == "only" and self.events)
        }

    @property
    def destination(self) -> str:
        """A digest of where messages go. Correcting a login or a token, or adding TLS, keeps it."""
        scheme, place = SCHEMES[self.scheme], self.topic
        if self.request:
            path, _, query = redact(f"http://host{self.request.target}").partition("?")
            place = f"{path.rstrip('/')}?{query}"
        hosts = sorted((host, 0 if port == scheme.port else port) for host, port in self.brokers)
        parts = msgspec.json.encode([scheme.transport, hosts, place, self.format])
        return hashlib.sha256(parts).hexdigest()[:12]

    @property
    def sender(self) -> str:
        """A digest that tells apart the publishers to one destination."""
        secrets = msgspec.json.encode([self.login, self.request, self.only, self.events])
        # It names a folder, so guessing a password from it is made slow.
        return hashlib.scrypt(
            secrets, salt=self.destination.encode(), n=2**12, r=8, p=1, dklen=6
        ).hex()


def publish_options(values: Mapping[str, Any], origin: str) -> PublishOptions:
    """From `url` and any other options. Raises SettingsError, starting with `origin`."""
    given = {key: value for key, value in values.items() if value is not None}
    try:
        check_names(given, ["url", "headers", *_Choices.__struct_fields__])
        if not isinstance(text := given.pop("url", None), str):
            raise SettingsError('it needs a url, such as "mqtt://host:1883/videoinfer/{source}"')
        url, query = _split_options(text)
        headers, address = [], _address(url)
        for key, value in _query(query, SCHEMES[url.scheme]):
            if key == "header":
                headers.append(value.partition(":")[::2])
            elif given.setdefault(key, value) != value:
                raise SettingsError(f"{key} is given twice, with different values")
        _check_combination(url, given)
        if SCHEMES[url.scheme].is_webhook:
            address["request"] = _request(url, given.pop("headers", {}), headers)
    except (SettingsError, SourceError) as error:
        raise SettingsError(f"{origin}: {error}") from None
    if isinstance(given.get("ca"), os.PathLike):
        given["ca"] = os.fspath(given["ca"])
    choices = msgspec.structs.asdict(parse_options(_Choices, given, origin))
    if events := choices["events"]:
        # As in a URL or a source's params, where a list can only be one text.
        types = {name.strip() for names in events for name in names.split(",")}
        choices |= {"only": "events", "events": tuple(sorted(types))}
    if ca := choices["ca"]:
        if not os.access(ca, os.R_OK):
            raise SettingsError(f"{origin}: ca: there is no file {ca} that can be read")
        choices |= {"ca": str(Path(ca).absolute()), "tls": "tls" in SCHEMES[url.scheme].options}
    return PublishOptions(**choices | address)


def _split_options(text: str) -> tuple[Url, str]:
    """The URL, and the part of it that has options."""
    scheme = SCHEMES.get(text.partition(":")[0].strip().lower())
    if not (scheme and scheme.is_webhook):
        url = parse_url(text, SCHEMES, is_broker=True)
        return url, url.rest.partition("?")[2]
    # A # before an @ may be part of a password.
    address, *options = re.split(r"#(?=[^#@]*$)", text.strip())
    url = parse_url(address, SCHEMES)
    if "#" in url.rest:
        raise SettingsError("options follow a webhook's #; write another # as %23, and @ as %40")
    return url, "".join(options)


def _request(url: Url, table: object, typed: list[tuple[str, str]]) -> WebhookRequest:
    if not isinstance(table, Mapping) and table != []:
        raise SettingsError('headers must be a table, such as { Authorization = "Bearer TOKEN" }')
    headers = {}
    for name, value in [*dict(table).items(), *typed]:
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise SettingsError("a header's name is one word; in a URL, write header=Name:value")
        # A token that is read from a file often ends with a line break.
        if not isinstance(value, str) or not re.fullmatch(r"[ -~]+", value.strip()):
            raise SettingsError("a header's value must be one line of ASCII text")
        if name.lower() in _RESERVED_HEADERS:
            raise SettingsError(f"the header {name} cannot be set")
        headers[name.lower()] = value.strip()
    if url.login and "authorization" in headers:
        raise SettingsError("give a login in the url or an Authorization header, not both")
    return WebhookRequest(f"/{url.rest.removeprefix('/')}", tuple(sorted(headers.items())))


def _unquoted(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        raise SettingsError("the url's % escapes are not UTF-8; write a % itself as %25") from None


def _address(url: Url) -> dict[str, Any]:
    """The fields of `PublishOptions` that say where to publish."""
    scheme = SCHEMES[url.scheme]
    rest = "" if scheme.is_webhook else url.rest
    if "@" in rest:
        # It may end a login, and a topic is shown in messages.
        raise SettingsError(f"it is unclear where the URL's password ends: {ESCAPING_ADVICE}")
    if len(url.hosts) > 1 and not scheme.many_brokers:
        raise SettingsError(f"{url.scheme}:// takes one broker; call publish once for each")
    topic = _unquoted(rest.partition("?")[0].removeprefix("/"))
    if re.search("[{}]", topic.replace(SOURCE, "")):
        raise SettingsError(f"only {SOURCE} may stand in braces in a topic")
    user, _, password = map(_unquoted, url.login.partition(":"))
    if url.login and (not user or "\0" in user + password):
        raise SettingsError("the url's login must be user:password")
    if user and not password and "sasl" in scheme.options:
        raise SettingsError("Kafka needs a password with the user: kafka://user:password@host")
    return {
        "scheme": url.scheme,
        "brokers": tuple(
            (f"[{host}]" if ":" in host else host, port or scheme.port) for host, port in url.hosts
        ),
        "topic": scheme.check_topic(topic),
        "login": BrokerLogin(user, password) if user else None,
    }


def _query(query: str, scheme: Scheme) -> list[tuple[str, Any]]:
    pairs: list[tuple[str, Any]] = []
    for pair in filter(None, query.split("&")):
        key, equals, text = map(_unquoted, pair.partition("="))
        if scheme.is_webhook and not (equals and key.isalpha()):
            # It may be the end of a token.
            raise SettingsError("a webhook's # starts options, such as #events=linger; write %23")
        check_names([key], [*_Choices.__struct_fields__, *["header"] * scheme.is_webhook])
        if key in ("queue", "qos") and re.fullmatch(r"-?[0-9]{1,18}", text):
            pairs.append((key, int(text)))
        elif key == "tls":
            pairs.append((key, {"true": True, "false": False}.get(text.lower(), text)))
        else:
            pairs.append((key, text))
    return pairs


def _check_combination(url: Url, given: Mapping[str, Any]) -> None:
    for key in given:
        schemes = [name for name, scheme in SCHEMES.items() if key in scheme.options]
        if schemes and url.scheme not in schemes:
            hint = "; MQTT over TLS is mqtts://" * (key in ("ca", "tls") and "mqtt" in url.scheme)
            raise SettingsError(f"{key} is for {':// and '.join(schemes)}://{hint}")
    if "events" in given and given.get("only") == "all":
        raise SettingsError("events sends only records that have such events; leave out `only`")
    if "sasl" in given and not url.login:
        raise SettingsError("sasl needs a login: kafka://user:password@host")
    if "ca" in given and given.get("tls") is False:
        raise SettingsError("ca is for TLS, but tls is false")


@lru_cache(maxsize=4096)
def mqtt_topic(pattern: str, source: str) -> str:
    """A source's topic, with wildcards and forbidden characters percent-encoded."""
    special = rf"[{_NOT_IN_MQTT_TOPICS}%]|^\$"
    name = re.sub(special, lambda match: quote(match[0], errors="surrogatepass"), source)
    return pattern.replace(SOURCE, name)


@lru_cache(maxsize=4096)
def kafka_topic(pattern: str, source: str) -> str:
    """A source's topic. Two sources may share one, but a message's key has the exact name."""
    if SOURCE not in pattern:
        return pattern
    room = (_KAFKA_TOPIC_LENGTH - len(pattern.replace(SOURCE, ""))) // pattern.count(SOURCE)
    name = re.sub(f"[{_NOT_IN_KAFKA_TOPICS}]", "_", source)[-room:]
    if pattern.startswith(SOURCE):
        # Kafka's own topics start with _, and it forbids . and .. as names.
        name = re.sub(r"^[._]", "-", name)
    return pattern.replace(SOURCE, name)
