"""Real brokers and a webhook's receiver on loopback, and subscribers that collect what arrives.

    with Mosquitto(tmp_path) as broker, broker.subscribe() as subscriber:   # or KafkaCluster()
        ...publish to broker.url()...
        subscriber.wait_for(40)
        subscriber.records()

All can `stop` and `start` again at the same address, and their subscribers miss nothing over it.
"""

import ctypes
import getpass
import json
import logging
import os
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import uuid
from contextlib import AbstractContextManager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from tests.conftest import need
from tests.support.waiting import free_port, wait_for


def make_certificate(folder, name="broker"):
    """A self-signed one for 127.0.0.1, and its key."""
    need(shutil.which("openssl"), "openssl is not installed")
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *subject, *files], check=True, capture_output=True)
    return certificate, key


class Received(NamedTuple):
    topic: str
    payload: bytes
    key: bytes | None = None


class _Subscriber(AbstractContextManager):
    def __init__(self):
        self.messages = []

    def records(self):
        return [json.loads(message.payload) for message in self.messages]

    def wait_for(self, count):
        wait_for(lambda: len(self.messages) >= count)


class Mosquitto(AbstractContextManager):
    """Started on entry.

    Args:
        login: The one user and password that it accepts.
        tls: Serve TLS, with the certificate `ca`.
        settings: Further lines of mosquitto.conf.
    """

    def __init__(self, folder, *, login=None, tls=False, settings=()):
        self._program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        need(self._program, "mosquitto is not installed")
        need(find_spec("paho"), "paho-mqtt is not installed")
        self.port, self.login, self.ca, self._process = free_port(), login, None, None
        folder = Path(folder) / f"mosquitto-{self.port}"
        folder.mkdir()
        lines = [
            f"user {getpass.getuser()}",
            f"listener {self.port} 127.0.0.1",
            f"allow_anonymous {'false' if login else 'true'}",
            # Subscribers' sessions outlast a restart.
            "persistence true",
            f"persistence_location {folder}/",
            "max_queued_messages 0",
            *settings,
        ]
        if login:
            command = ["mosquitto_passwd", "-b", "-c", folder / "passwords", *login]
            subprocess.run(command, check=True, capture_output=True)
            lines.append(f"password_file {folder}/passwords")
        if tls:
            self.ca, key = make_certificate(folder)
            lines += [f"certfile {self.ca}", f"keyfile {key}"]
        self._config, self._log = folder / "mosquitto.conf", folder / "log"
        self._config.write_text("\n".join(lines) + "\n")

    def url(self, topic=""):
        login = ":".join(quote(part, safe="") for part in self.login) + "@" if self.login else ""
        address = f"{login}127.0.0.1:{self.port}/{topic}"
        return f"mqtts://{address}?ca={quote(str(self.ca))}" if self.ca else f"mqtt://{address}"

    def start(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen([self._program, "-c", self._config], stderr=log)
        wait_for(lambda: " running" in self._log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, self._log.read_text()

    def stop(self):
        if self._process:
            self._process.terminate()
            self.resume()
            self._process.wait()
            self._process = None

    def stall(self):
        """Keep the connections open, and answer nothing."""
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def subscribe(self, topic="#"):
        return _MqttSubscriber(self, topic)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()


class _MqttSubscriber(_Subscriber):
    def __init__(self, broker, topic):
        from paho.mqtt.client import CallbackAPIVersion, Client

        super().__init__()
        subscribed = threading.Event()
        self._client = client = Client(
            CallbackAPIVersion.VERSION2, uuid.uuid4().hex[:20], clean_session=False
        )
        client.on_message = lambda _, __, m: self.messages.append(Received(m.topic, m.payload))
        client.on_subscribe = lambda *_: subscribed.set()
        client.reconnect_delay_set(0.1, 0.2)
        if broker.login:
            client.username_pw_set(*broker.login)
        if broker.ca:
            client.tls_set(str(broker.ca))
        client.connect("127.0.0.1", broker.port)
        client.subscribe(topic, qos=1)
        client.loop_start()
        assert subscribed.wait(30)

    def __exit__(self, *exception):
        self._client.disconnect()
        self._client.loop_stop()


class Receiver(_Subscriber):
    """An HTTP server that is its own subscriber. A message's `topic` is its path and query.

    Attributes:
        answer: Gives a request's status and headers. Only what it accepts is in `messages`.
        requests: The path and headers of each, accepted or not.
    """

    def __init__(self, certificate=None):
        super().__init__()
        self.port, self.requests, self.answer = free_port(), [], lambda request: (204, {})
        self._certificate, self._server, self._connections = certificate, None, []

    def url(self, path="hook"):
        return f"http{'s' * bool(self._certificate)}://127.0.0.1:{self.port}/{path}"

    def start(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def handle(self):
                receiver._connections.append(self.connection)
                with suppress(OSError):
                    super().handle()

            def do_POST(self):
                self.body = self.rfile.read(length := int(self.headers["content-length"]))
                if len(self.body) < length:
                    raise ConnectionError("the sender was killed")
                receiver.requests.append((self.path, self.headers))
                status, headers = receiver.answer(self)
                if 200 <= status < 300:
                    receiver.messages.append(Received(self.path, self.body))
                self.send_response(status)
                for name, value in ({"content-length": 0} | headers).items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if self._certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*self._certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
        while self._connections:
            with suppress(OSError):
                self._connections.pop().shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()


def _quiet():
    return {"logger": logging.Logger("librdkafka", logging.CRITICAL + 1), "log_level": 0}


class KafkaCluster(AbstractContextManager):
    """librdkafka's mock cluster, which speaks Kafka's protocol over TCP. Started at once.

    Python has no binding for its controls, so they are called in the wheel's own library.
    """

    def __init__(self, brokers=1):
        need(find_spec("confluent_kafka"), "confluent-kafka is not installed")
        import confluent_kafka

        package = Path(confluent_kafka.__file__).parent
        found = [
            *package.parent.glob("confluent_kafka.libs/librdkafka*"),
            *package.glob(".dylibs/librdkafka*"),
        ]
        need(found, "confluent-kafka did not come with its own librdkafka")
        self._library, self._brokers = ctypes.CDLL(str(found[0])), brokers
        settings = self._pointer("conf_new")
        self._library.rd_kafka_conf_set(settings, b"log_level", b"0", None, ctypes.c_size_t(0))
        self._handle = self._pointer("new", 0, settings, None, ctypes.c_size_t(0))
        self._cluster = self._pointer("mock_cluster_new", self._handle, brokers)
        addresses = self._pointer("mock_cluster_bootstraps", self._cluster)
        self.addresses = ctypes.string_at(addresses).decode()

    def _pointer(self, name, *arguments):
        function = getattr(self._library, f"rd_kafka_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def url(self, topic=""):
        return f"kafka://{self.addresses}/{topic}"

    def start(self):
        for broker in range(1, self._brokers + 1):
            self._library.rd_kafka_mock_broker_set_up(self._cluster, broker)

    def stop(self):
        for broker in range(1, self._brokers + 1):
            self._library.rd_kafka_mock_broker_set_down(self._cluster, broker)

    def fail_topic(self, topic, code):
        self._library.rd_kafka_mock_topic_set_error(self._cluster, topic.encode(), code)

    def fail_requests(self, api_key, codes):
        """The next requests of this kind get these errors. Produce is kind 0."""
        array = (ctypes.c_int * len(codes))(*codes)
        self._library.rd_kafka_mock_push_request_errors_array(
            self._cluster, ctypes.c_int16(api_key), ctypes.c_size_t(len(codes)), array
        )

    def subscribe(self, topic="videoinfer", partitions=4):
        """The cluster keeps only the last 5 MB of each partition."""
        self._library.rd_kafka_mock_topic_create(self._cluster, topic.encode(), partitions, 1)
        return _KafkaSubscriber(self, topic, partitions)

    def __exit__(self, *exception):
        self._library.rd_kafka_mock_cluster_destroy(self._cluster)
        self._library.rd_kafka_destroy(self._handle)


class _KafkaSubscriber(_Subscriber):
    def __init__(self, cluster, topic, partitions):
        from confluent_kafka import Consumer, TopicPartition

        super().__init__()
        self._consumer = Consumer(
            {
                "bootstrap.servers": cluster.addresses,
                "group.id": uuid.uuid4().hex,
                "enable.auto.commit": False,
                "fetch.wait.max.ms": 20,
                "fetch.error.backoff.ms": 50,
                "reconnect.backoff.max.ms": 200,
                **_quiet(),
            }
        )
        self._consumer.assign([TopicPartition(topic, number, 0) for number in range(partitions)])
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._read)
        self._thread.start()

    def _read(self):
        while not self._done.is_set():
            batch = self._consumer.consume(1000, 0.02)
            self.messages += [
                Received(m.topic(), m.value(), m.key()) for m in batch if not m.error()
            ]

    def __exit__(self, *exception):
        self._done.set()
        self._thread.join()
        self._consumer.close()
