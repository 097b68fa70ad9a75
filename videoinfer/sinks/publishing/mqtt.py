"""One connection to an MQTT broker, through paho's interface for an external event loop.

Each connection has a new client and a clean session. What the last one left unacknowledged goes
back to the outbox, so paho holds nothing while the broker is away.
"""

import secrets
import select
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, cast

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from .messages import Message
from .options import mqtt_topic
from .outbox import POLL_SECONDS
from .status import BrokerRefused, LoginRefused
from .transport import Transport

_CONNECT_SECONDS = 10.0
_KEEPALIVE_SECONDS = 10
_UNSUPPORTED_VERSION = 132
# Of CONNACK's reasons: client identifier, user or password, not authorised, banned, method.
_LOGIN_REFUSALS = (133, 134, 135, 138, 140)
# Some brokers refuse a message by hanging up. The first loss may be any message's doing, or none's.
_MAX_LOSSES = 4
# A packet's identifier has 16 bits.
_MAX_IN_FLIGHT = 60_000
# The maximum that a packet adds to its topic and payload.
_HEADER_BYTES = 10


class MqttTransport(Transport):
    """Publishes to a broker in MQTT 5, or in 3.1.1 if it declines that."""

    # paho's name lookup and TCP connect cannot be interrupted. All else ends well within this.
    stop_seconds = 1.0

    def run(self) -> None:
        options = self._options
        ((host, port),) = options.brokers
        # Only version 5 tells when a message is refused.
        for version in (MQTTProtocolVersion.MQTTv5, MQTTProtocolVersion.MQTTv311):
            name = f"videoinfer{secrets.token_hex(6)}"
            client = Client(
                CallbackAPIVersion.VERSION2, name, protocol=version, reconnect_on_failure=False
            )
            client.connect_timeout = _CONNECT_SECONDS
            # The window is kept here, since paho's own limit cannot follow the broker's.
            client.max_inflight_messages = 0
            # With this set, paho writes only in `loop_write`.
            client.on_socket_register_write = lambda *_: None
            if options.login:
                client.username_pw_set(options.login.user, options.login.password or None)
            if options.scheme == "mqtts":
                client.tls_set_context(_tls_context(options.ca, self._should_stop))
            client.connect(host.strip("[]"), port, _KEEPALIVE_SECONDS)
            with closing(cast(socket.socket, client.socket())) as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._log_in(client):
                    return self._serve(client)
        raise BrokerRefused("the broker speaks neither MQTT 5 nor 3.1.1")

    def _log_in(self, client: Client) -> bool:
        """False if the broker does not speak the client's version."""
        reply: list[Any] = []
        client.on_connect = lambda *arguments: reply.extend(arguments[3:])
        deadline = time.monotonic() + _CONNECT_SECONDS
        while not reply:
            if self._should_stop() or time.monotonic() > deadline:
                raise TimeoutError("the broker does not answer")
            _check(client, client.loop_write())
            _wait(client)
            code = _read(client)
            if not reply:
                _check(client, code)
        reason, properties = reply
        if reason.value == _UNSUPPORTED_VERSION:
            return False
        if reason.is_failure:
            kind = LoginRefused if reason.value in _LOGIN_REFUSALS else ConnectionError
            raise kind(f"the broker refuses the connection: {reason}")
        if getattr(properties, "MaximumQoS", 1) < self._options.qos:
            raise BrokerRefused("the broker takes only qos=0")
        if self._options.qos:
            allowed = getattr(properties, "ReceiveMaximum", _MAX_IN_FLIGHT)
            self._window = min(self._window, allowed, _MAX_IN_FLIGHT)
        self._max_bytes = getattr(properties, "MaximumPacketSize", 2**28)
        return True

    def _serve(self, client: Client) -> None:
        # By packet identifier, or at QoS 0, which has none, by number.
        self._in_flight: dict[int, Message] = {}
        self._acknowledged: list[Message] = []
        if self._options.qos:
            client.on_publish = self._on_puback
        self._note_connected()
        try:
            while not self._should_stop():
                code = _read(client)
                self._deliver(self._acknowledged)
                _check(client, code)
                if client.loop_misc() or not client.socket():
                    raise TimeoutError("the broker has stopped answering")
                self._write(client)
                if self._outbox.awaits_broker():
                    _wait(client)
                else:
                    self._outbox.linger()
        except ConnectionError:
            self._count_loss()
            raise
        client.disconnect()
        client.loop_write()

    def _on_puback(self, _: Client, __: object, mid: int, reason: ReasonCode, ___: object) -> None:
        message = self._in_flight.pop(mid)
        if reason.is_failure:
            self._refuse(message, f"the broker refused it: {reason}")
        else:
            self._acknowledged.append(message)

    def _write(self, client: Client) -> None:
        pattern, qos = self._options.topic, self._options.qos
        for message, payload in self._take(self._window):
            topic = mqtt_topic(pattern, message.batch.source)
            try:
                if len(payload) + len(topic.encode()) + _HEADER_BYTES > self._max_bytes:
                    raise ValueError(f"the broker takes at most {self._max_bytes} bytes")
                mid = client.publish(topic, payload, qos).mid
            except ValueError as error:
                self._refuse(message, str(error))
            else:
                self._in_flight[mid if qos else message.number] = message
        _check(client, client.loop_write())
        if not qos and not client.want_write():
            self._deliver(list(self._in_flight.values()))
            self._in_flight.clear()

    def _count_loss(self) -> None:
        for message in self._in_flight.values():
            message.losses += 1
            if message.losses >= _MAX_LOSSES:
                self._refuse(message, "the broker hangs up on it; it may be too large or forbidden")


def _read(client: Client) -> MQTTErrorCode:
    try:
        return client.loop_read()
    except (ValueError, LookupError):
        # paho 2.1 raises these for an unknown reason code, such as Mosquitto's for a large message.
        return MQTTErrorCode.MQTT_ERR_PROTOCOL


def _check(client: Client, code: MQTTErrorCode) -> None:
    if code == MQTTErrorCode.MQTT_ERR_PROTOCOL:
        raise ConnectionError("the broker's answer is not valid MQTT")
    if code or not client.socket():
        raise ConnectionError("the broker closed the connection")


def _wait(client: Client) -> None:
    """Briefly, for the socket. paho's own loop uses `select`, which fails above descriptor 1023."""
    poll = select.poll()
    events = select.POLLIN | (select.POLLOUT if client.want_write() else 0)
    poll.register(cast(socket.socket, client.socket()), events)
    poll.poll(POLL_SECONDS * 1000)


def _tls_context(ca: str | None, should_stop: Callable[[], bool]) -> ssl.SSLContext:
    class StoppableSocket(ssl.SSLSocket):
        """Gives up its handshake, which paho waits for, when the publisher stops."""

        def do_handshake(self, block: bool = False) -> None:
            self.settimeout(POLL_SECONDS)
            deadline = time.monotonic() + _CONNECT_SECONDS
            try:
                while not should_stop() and time.monotonic() < deadline:
                    with suppress(TimeoutError):
                        return super().do_handshake()
                raise TimeoutError("the broker does not answer")
            except OSError as error:
                self.close()
                if isinstance(error, ssl.SSLCertVerificationError):
                    problem = f"its certificate is not trusted: {error.verify_message}"
                    raise BrokerRefused(problem) from None
                raise

    context = ssl.create_default_context(cafile=ca)
    context.sslsocket_class = StoppableSocket
    return context
