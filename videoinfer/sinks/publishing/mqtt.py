"""One connection to an MQTT broker, through paho.

Each connection has a new client and a clean session. What the last one left unacknowledged goes
back to the outbox, so paho holds nothing while the broker is away.
"""

from __future__ import annotations

import contextlib
import secrets
import ssl
import time
from collections.abc import Callable
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion

from .messages import Message
from .topics import mqtt_topic
from .transport import LoginRefused, Refused, Transport
from .wire import CONNECT_SECONDS, Wire

_KEEPALIVE_SECONDS = 10
_UNSUPPORTED_VERSION = 132
# Of CONNACK's reasons: client identifier, user or password, not authorised, banned, method.
_LOGIN_REFUSALS = (133, 134, 135, 138, 140)
# Some brokers refuse a message by hanging up. The first loss may be any message's doing, or none's.
_MAX_LOSSES = 4
# A packet's identifier has 16 bits.
_MAX_FLYING = 60_000
# The most that a packet adds to its topic and payload.
_HEADER_BYTES = 10
# PUBACK's reasons.
_FIRST_FAILURE = 0x80
_REFUSALS = {
    0x87: "not authorised",
    0x90: "the topic is not valid",
    0x95: "it is too large",
    0x97: "a quota is used up",
}


class _Client(Client):
    """Overrides two of paho's private methods, for which it has no public hooks."""

    wire: Wire
    on_answer: Callable[[int, int], None]

    def _create_socket(self) -> Any:
        return self.wire

    def _handle_pubackcomp(self, cmd: str) -> MQTTErrorCode:
        # paho's own takes a third of a message's time to build objects that nothing here reads,
        # and hangs up on the code with which Mosquitto refuses a large message.
        packet = self._in_packet["packet"]
        mid = int.from_bytes(packet[:2])
        if self._out_messages.pop(mid, None):
            self.on_answer(mid, packet[2] if len(packet) > 2 else 0)
        return MQTTErrorCode.MQTT_ERR_SUCCESS


class MqttTransport(Transport):
    def run(self) -> None:
        # Only version 5 tells when a message is refused.
        for version in (MQTTProtocolVersion.MQTTv5, MQTTProtocolVersion.MQTTv311):
            self._wire = Wire(self._ending)
            try:
                if self._connect(version):
                    return self._serve()
            finally:
                self._wire.release()
        raise Refused("the broker speaks neither MQTT 5 nor 3.1.1")

    def _connect(self, version: MQTTProtocolVersion) -> bool:
        """False if the broker does not speak this version."""
        options = self._options
        ((host, port),) = options.brokers
        context = (
            ssl.create_default_context(cafile=options.ca) if options.scheme == "mqtts" else None
        )
        try:
            self._wire.connect(host.strip("[]"), port, context)
        except ssl.SSLCertVerificationError as error:
            raise Refused(f"its certificate is not trusted: {error.verify_message}") from None

        replies: list[Any] = []
        self._client = client = _Client(
            CallbackAPIVersion.VERSION2,
            f"videoinfer{secrets.token_hex(6)}",
            protocol=version,
            reconnect_on_failure=False,
        )
        client.wire = self._wire
        client.on_connect = lambda *arguments: replies.extend(arguments[3:])
        # The window is kept here, since paho's own limit cannot follow the broker's.
        client.max_inflight_messages = 0
        if options.login:
            client.username_pw_set(options.login.user, options.login.password or None)
        client.connect(host, port, _KEEPALIVE_SECONDS)
        deadline = time.monotonic() + CONNECT_SECONDS
        while not replies:
            if self._ending() or time.monotonic() > deadline:
                raise TimeoutError("the broker does not answer")
            self._wire.push()
            self._wire.wait()
            if self._wire.pull() and client.loop_read() and not replies:
                raise ConnectionError("the answer is not an MQTT broker's")
        return self._accept(*replies)

    def _accept(self, reason: Any, properties: Any) -> bool:
        if reason.value == _UNSUPPORTED_VERSION:
            return False
        if reason.is_failure:
            kind = LoginRefused if reason.value in _LOGIN_REFUSALS else ConnectionError
            raise kind(f"the broker refuses the connection: {reason}")
        if getattr(properties, "MaximumQoS", 1) < self._options.qos:
            raise Refused("the broker takes only qos=0")
        if self._options.qos:
            allowed = getattr(properties, "ReceiveMaximum", _MAX_FLYING)
            self._window = min(self._window, allowed, _MAX_FLYING)
        self._most_bytes = getattr(properties, "MaximumPacketSize", 2**28)
        return True

    def _serve(self) -> None:
        client, wire = self._client, self._wire
        # By packet identifier, or at QoS 0, which has none, by number.
        self._flying: dict[int, Message] = {}
        self._acknowledged: list[Message] = []
        client.on_answer = self._on_answer
        self._note_connected()
        try:
            while not self._ending():
                self._read()
                self._write()
                if client.loop_misc():
                    raise TimeoutError("the broker has stopped answering")
                if self._outbox.is_pressed():
                    wire.wait()
                else:
                    self._outbox.rest()
        except OSError as error:
            if not isinstance(error, TimeoutError):
                self._blame_flying()
            raise
        finally:
            del client.on_answer
        client.disconnect()
        with contextlib.suppress(OSError):
            wire.push()

    def _read(self) -> None:
        self._wire.pull()
        try:
            while self._wire.unread:
                code = self._client.loop_read()
                if code == MQTTErrorCode.MQTT_ERR_PROTOCOL:
                    raise ConnectionError("the broker's answer is not valid MQTT")
                if code or not self._client.socket():
                    raise ConnectionError("the broker closed the connection")
        finally:
            self._deliver(self._acknowledged)

    def _on_answer(self, mid: int, code: int) -> None:
        message = self._flying.pop(mid)
        if code >= _FIRST_FAILURE:
            self._refuse(message, f"the broker refused it: {_REFUSALS.get(code, f'code {code}')}")
        else:
            self._acknowledged.append(message)

    def _write(self) -> None:
        pattern, qos = self._options.topic, self._options.qos
        for message, payload in self._take(self._window):
            topic = mqtt_topic(pattern, message.parcel.source)
            try:
                if len(payload) + len(topic.encode()) + _HEADER_BYTES > self._most_bytes:
                    raise ValueError(f"the broker takes at most {self._most_bytes} bytes")
                mid = self._client.publish(topic, payload, qos).mid
            except ValueError as error:
                self._refuse(message, str(error))
            else:
                self._flying[mid if qos else message.number] = message
        self._wire.push()
        if not qos and not self._wire.unsent:
            self._deliver(list(self._flying.values()))
            self._flying.clear()

    def _blame_flying(self) -> None:
        for message in self._flying.values():
            message.losses += 1
            if message.losses >= _MAX_LOSSES:
                self._refuse(message, "the broker hangs up on it; it may be too large or forbidden")
