"""One Kafka producer, through confluent-kafka. librdkafka reconnects and retries by itself."""

import logging
from functools import partial
from typing import Any

import msgspec
from confluent_kafka import KafkaError, KafkaException, Producer

from .messages import Message
from .options import PublishOptions, kafka_topic
from .outbox import POLL_SECONDS
from .status import BrokerRefused, LoginRefused
from .transport import Transport

_STATISTICS_MILLISECONDS = 250
# The producer has ended, and the next one sends the message again.
_RETRIED = KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT, KafkaError._FATAL


class _BrokerState(msgspec.Struct):
    """One broker in librdkafka's statistics."""

    state: str


class _ProducerStatistics(msgspec.Struct):
    """The part of librdkafka's statistics that is read."""

    brokers: dict[str, _BrokerState]


def producer_settings(options: PublishOptions) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "bootstrap.servers": ",".join(f"{host}:{port}" for host, port in options.brokers),
        "client.id": "videoinfer",
        # In order and once each, however long a broker is away.
        "enable.idempotence": True,
        "message.timeout.ms": 0,
        # The Java client's choice of partition for a key.
        "partitioner": "murmur2_random",
        # The outbox is the limit, and the broker decides what is too large.
        "queue.buffering.max.messages": 0,
        "queue.buffering.max.kbytes": 2**31 - 1,
        "message.max.bytes": 10**8,
        # The outbox has already let messages gather.
        "linger.ms": 1,
        "reconnect.backoff.max.ms": 5000,
        "socket.keepalive.enable": True,
        "socket.nagle.disable": True,
        "security.protocol": ("sasl_" if options.login else "")
        + ("ssl" if options.tls else "plaintext"),
    }
    if options.ca:
        settings["ssl.ca.location"] = options.ca
    if options.login:
        settings["sasl.mechanism"] = options.sasl.upper()
        settings["sasl.username"] = options.login.user
        settings["sasl.password"] = options.login.password
    return settings


class KafkaTransport(Transport):
    """Publishes to a Kafka cluster, with each source's name as its messages' key."""

    def run(self) -> None:
        self._acknowledged: list[Message] = []
        self._failure: Exception | None = None
        self._reason = "no broker answers"
        self._has_failed = False
        # A logger outside the hierarchy. What matters in its lines also reaches `_on_error`.
        silent = logging.Logger("librdkafka", logging.CRITICAL + 1)
        hooks = {
            "logger": silent,
            "error_cb": self._on_error,
            "stats_cb": self._on_statistics,
            "statistics.interval.ms": _STATISTICS_MILLISECONDS,
        }
        try:
            producer = Producer(producer_settings(self._options) | hooks)
        except KafkaException as error:
            raise BrokerRefused(error.args[0].str()) from None
        try:
            self._serve(producer)
        finally:
            producer.purge(in_queue=True, in_flight=True, blocking=False)
            producer.poll(0)
            self._deliver(self._acknowledged)
            # This joins librdkafka's threads, which a traceback's reference would put off.
            del producer
        if self._failure:
            raise self._failure

    def _serve(self, producer: Producer) -> None:
        while not self._should_stop() and not self._failure:
            # While no broker answers, messages stay where newer ones can replace them.
            if self._status.connected or not self._has_failed:
                self._write(producer)
            if self._outbox.awaits_broker() or (self._outbox and not self._status.connected):
                producer.poll(POLL_SECONDS)
            else:
                self._outbox.linger()
                producer.poll(0)
            self._deliver(self._acknowledged)

    def _write(self, producer: Producer) -> None:
        for message, payload in self._take(self._window):
            source = message.batch.source
            topic = kafka_topic(self._options.topic, source)
            on_delivery = partial(self._on_delivery, message)
            try:
                producer.produce(topic, payload, source.encode(), on_delivery=on_delivery)
            except KafkaException as error:
                self._on_delivery(message, error.args[0], None)

    def _on_delivery(self, message: Message, error: KafkaError | None, _: object) -> None:
        if error is None:
            self._acknowledged.append(message)
            self._status.connected = True
        elif error.code() not in _RETRIED:
            self._refuse(message, error.str())

    def _on_error(self, error: KafkaError) -> None:
        code, text = error.code(), error.str()
        if code == KafkaError._AUTHENTICATION:
            self._failure = LoginRefused(text)
        elif (code == KafkaError._SSL and "certificate verify failed" in text) or (
            error.fatal() and "authorization" in text.lower()
        ):
            self._failure = BrokerRefused(text)
        elif error.fatal():
            self._failure = ConnectionError(text)
        elif code != KafkaError._ALL_BROKERS_DOWN:
            self._reason = text
            # That all are down may be said only once, however many tries follow.
            if self._has_failed and not self._status.connected and not self._failure:
                self._status.note_failure(text)
        elif not self._failure:
            self._has_failed = True
            self._status.note_failure(self._reason)

    def _on_statistics(self, text: str) -> None:
        """Nothing else tells that a broker is up."""
        brokers = msgspec.json.decode(text, type=_ProducerStatistics).brokers.values()
        if not self._failure and any(broker.state == "UP" for broker in brokers):
            self._note_connected()
