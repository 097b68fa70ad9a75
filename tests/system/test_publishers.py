"""Publishers against Mosquitto and librdkafka's mock cluster, both on loopback."""

import gc
import json
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import ClassVar

import numpy as np
import psutil
import pytest

from tests.conftest import need
from tests.fakes.old_mqtt import old_mqtt_before
from tests.support.brokers import KafkaCluster, Mosquitto, make_certificate
from tests.support.publishing import connect, counts, frames_of, said, send
from tests.support.records import answers, make_records
from tests.support.waiting import free_port, wait_for
from videoinfer import SettingsError
from videoinfer.sinks.jsonl import encode_lines
from videoinfer.sinks.publishing import Publishers, outbox, publisher, transport
from videoinfer.sinks.publishing.options import SCHEMES, Scheme

pytestmark = pytest.mark.timeout(90)


@pytest.fixture(params=["mqtt", "kafka"])
def broker(request, tmp_path):
    with Mosquitto(tmp_path) if request.param == "mqtt" else KafkaCluster(brokers=2) as running:
        yield running


@pytest.fixture
def publishers():
    need(find_spec("paho") and find_spec("confluent_kafka"), "the mqtt or kafka extra is missing")
    opened = Publishers()
    yield opened
    opened.close(0)


@pytest.fixture
def pool(publishers):
    with ThreadPoolExecutor() as threads:
        yield threads
        publishers.interrupt()


def resources():
    process = psutil.Process()
    return process.num_threads(), process.num_fds()


def test_messages_are_the_lines_of_the_file_as_they_were_when_sent(broker, publishers):
    records = make_records("gate/a+b.mp4", frames=3, extras={1: {"events": [{"type": "a\nb"}]}})
    records.objects.attributes["reid"] = answers(*[{"embedding": np.ones(2, np.float32)}] * 6)
    records.objects.attributes["colour"] = answers(*[{"label": "red"}] * 6)
    records.objects.dwell_seconds["door"] = np.array([1, np.nan] * 3, np.float32)
    lines = encode_lines(records).splitlines()
    with broker.subscribe() as subscriber:
        broker.stop()
        connect(publishers, broker.url()).send(records, wait=False)
        result = records.result(1)
        result.objects.xyxy *= 2
        result.objects.dwell_seconds["door"][:] = 0
        result.objects.attributes["reid"][0]["embedding"] *= 2
        result.objects.attributes["colour"][0].clear()
        result.events[0].clear()
        broker.start()
        assert publishers.flush(30)
        subscriber.wait_for(3)
    where = ("videoinfer/gate/a%2Bb.mp4", None)
    topic, key = where if isinstance(broker, Mosquitto) else ("videoinfer", b"gate/a+b.mp4")
    assert subscriber.messages == [(topic, line, key) for line in lines]


def test_only_events_in_dlstreamers_format(broker, publishers):
    extras = {2: {"events": [{"type": "b"}]}, 1: {"error": "x"}, 0: {"events": [{"type": "a"}]}}
    with broker.subscribe() as subscriber:
        events = connect(publishers, broker.url(), only="events", format="dlstreamer")
        events.send(make_records(frames=4), wait=True)
        events.send(make_records(first=25, frames=4, extras=extras), wait=True)
        publishers.close(30)
        subscriber.wait_for(2)
    found = [(record["timestamp"], record["events"]) for record in subscriber.records()]
    assert found == [(10**9, [{"type": "a"}]), (1_080_000_000, [{"type": "b"}])]
    assert counts(events) == (2, 0, 0, 0)


def test_a_file_job_waits_over_a_restart_and_loses_nothing(
    broker, publishers, pool, caplog, capfd, monkeypatch
):
    monkeypatch.setattr(outbox, "_WARN_AFTER_SECONDS", 0.3)
    with broker.subscribe() as subscriber:
        files, stopped = connect(publishers, broker.url(), queue=50), threading.Event()

        def job():
            for first in range(0, 240, 60):
                for source in "abc":
                    files.send(make_records(source, first, frames=60), wait=True)
                assert first < 60 or stopped.wait(30)

        running = pool.submit(job)
        wait_for(lambda: counts(files)[0] > 100)
        broker.stop()
        stopped.set()
        wait_for(lambda: files.outbox.stats().connection_failures > 1 and said(caplog, "waiting"))
        assert not files.outbox.stats().connected and files.outbox.stats().last_error
        assert counts(files)[1:] == (0, 0, 50) and not running.done()
        assert not publishers.flush(0.05)
        broker.start()
        running.result(60)
        assert publishers.flush(None) and counts(files) == (720, 0, 0, 0)
        assert files.outbox.stats().connected
        wait_for(lambda: len({message.payload for message in subscriber.messages}) == 720)
    for source in "abc":
        # What was on its way when the broker stopped may come twice.
        assert list(dict.fromkeys(frames_of(subscriber, source))) == list(range(240))
    assert [said(caplog, words) for words in ("no connection", "waiting", ": connected")] == [1] * 3
    assert not capfd.readouterr().err


def test_live_sources_keep_the_newest_while_the_broker_is_away(broker, publishers, caplog):
    with broker.subscribe() as subscriber:
        broker.stop()
        live = connect(publishers, broker.url())
        wait_for(lambda: live.outbox.stats().connection_failures)
        send(live, range(1000), wait=False)
        gc.collect()
        blocks = sys.getallocatedblocks()
        send(live, range(1000, 6000), wait=False)
        gc.collect()
        assert sys.getallocatedblocks() - blocks < 2500
        assert counts(live) == (0, 5744, 0, 256)
        broker.start()
        assert publishers.flush(30) and counts(live) == (256, 5744, 0, 0)
        subscriber.wait_for(256)
    assert frames_of(subscriber) == list(range(5744, 6000))
    assert said(caplog, "dropping") == 1


def test_threads_and_descriptors_stay_flat_over_restarts(broker, publishers):
    gc.collect()
    before = resources()
    live = connect(publishers, broker.url())
    send(live, range(20), wait=False)
    assert publishers.flush(30)
    # Kafka connects to its second broker only when it has need of it, and both ends are ours.
    restarts, slack = (2, 0) if isinstance(broker, Mosquitto) else (6, 2)
    limit = np.add(resources(), (0, slack))
    for _ in range(restarts):
        broker.stop()
        wait_for(lambda: not live.outbox.stats().connected)
        broker.start()
        send(live, range(20), wait=False)
        assert publishers.flush(30)
        # librdkafka finds the cluster again on threads of their own, which end a little later.
        wait_for(lambda: (np.array(resources()) <= limit).all())
    publishers.close(0)
    wait_for(lambda: (np.array(resources()) <= before).all(), 5)


def test_interrupt_frees_a_waiting_send_and_flush(broker, publishers, pool):
    broker.stop()
    files = connect(publishers, broker.url(), queue=4)
    sending = pool.submit(send, files, range(10), wait=True)
    wait_for(lambda: counts(files)[3] == 4)
    flushing = pool.submit(publishers.flush, None)
    publishers.interrupt()
    sending.result(10)
    assert flushing.result(10) is False and counts(files) == (0, 6, 0, 4)
    broker.start()
    publishers.close(30)
    assert counts(files) == (4, 6, 0, 0) and not publishers.flush(0)


@pytest.mark.parametrize("scheme", ["mqtt", "mqtts", "kafka"])
def test_close_does_not_wait_for_a_server_that_never_answers(scheme, publishers, caplog):
    with socket.create_server(("127.0.0.1", 0)) as server:
        live = connect(publishers, f"{scheme}://127.0.0.1:{server.getsockname()[1]}")
        send(live, range(5), wait=False)
        with server.accept()[0]:
            publishers.close(0.05)
            assert not [thread for thread in threading.enumerate() if "videoinfer" in thread.name]
    send(live, range(300), wait=True)
    assert counts(live) == (0, 305, 0, 0) and said(caplog, "5 messages undelivered") == 1
    assert publishers.stats() == {live.name: live.outbox.stats()}


def test_close_does_not_wait_for_a_connection_that_is_never_accepted(publishers):
    # With its backlog full, a listener ignores further attempts, as a host that is off does.
    server = socket.create_server(("127.0.0.1", 0), backlog=0)
    with server, socket.create_connection(server.getsockname()):
        live = connect(publishers, f"mqtt://127.0.0.1:{server.getsockname()[1]}")
        time.sleep(0.3)
        started = time.monotonic()
        publishers.close(0)
        assert time.monotonic() - started < 3
    live.join(30)
    assert live.is_idle


def test_a_stalled_broker_is_left_and_nothing_is_lost(tmp_path, publishers, monkeypatch):
    with Mosquitto(tmp_path) as broker, broker.subscribe() as subscriber:
        monkeypatch.setattr("videoinfer.sinks.publishing.mqtt._KEEPALIVE_SECONDS", 1)
        files = connect(publishers, broker.url())
        wait_for(lambda: files.outbox.stats().connected)
        broker.stall()
        send(files, range(100), wait=True)
        wait_for(lambda: not files.outbox.stats().connected)
        broker.resume()
        assert publishers.flush(30) and counts(files) == (100, 0, 0, 0)
        wait_for(lambda: len(set(frames_of(subscriber))) == 100)


def test_cameras_never_push_out_a_files_records(publishers):
    shared = connect(publishers, f"mqtt://127.0.0.1:{free_port()}", queue=8)
    send(shared, range(4), wait=True)
    send(shared, range(100), wait=False, source="camera")
    assert counts(shared) == (0, 96, 0, 8)
    held = [json.loads(m.batch.payload(0)) for m in shared.outbox.take(8)]
    assert [record["frame"] for record in held] == [*range(4), *range(96, 100)]


def test_a_reload_closes_what_is_no_longer_used(broker, publishers, monkeypatch):
    monkeypatch.setattr(publisher, "_QUIET_SECONDS", 0.05)

    def threads():
        return sum(thread.name.startswith("videoinfer-") for thread in threading.enumerate())

    with broker.subscribe() as subscriber:
        old, new = connect(publishers, broker.url()), connect(publishers, broker.url(), queue=9)
        assert connect(publishers, broker.url(), queue=256) is old and threads() == 2
        send(old, range(50), wait=False)
        publishers.retain([new])
        wait_for(lambda: threads() == 1)
        assert counts(old) == (50, 0, 0, 0) and not old.outbox.stats().connected
        # A frame that was read before the reload.
        send(old, [50], wait=True)
        subscriber.wait_for(51)
        wait_for(lambda: threads() == 1)
    assert frames_of(subscriber) == list(range(51))
    assert [stats.delivered for stats in publishers.stats().values()] == [51, 0]


def test_a_retired_publisher_gives_up_on_cameras_but_not_on_files(publishers, monkeypatch):
    monkeypatch.setattr(publisher, "_RETIRED_FLUSH_SECONDS", 0.05)
    url = f"mqtt://127.0.0.1:{free_port()}"
    files, live = connect(publishers, f"{url}/files"), connect(publishers, f"{url}/live")
    send(files, range(3), wait=True)
    send(live, range(3), wait=False)
    publishers.retain([])
    live.join(30)
    failures = files.outbox.stats().connection_failures
    wait_for(lambda: files.outbox.stats().connection_failures > failures)
    assert counts(live) == (0, 3, 0, 0) and counts(files) == (0, 0, 0, 3)


@pytest.mark.parametrize("qos", [0, 1])
def test_password_and_tls(tmp_path, publishers, qos):
    broker = Mosquitto(tmp_path, login=("me@home", "hunter2/#%é"), tls=True)
    with broker, broker.subscribe() as subscriber:
        secured = connect(publishers, broker.url("site/{source}"), qos=qos)
        # Far more than a socket's buffer holds.
        send(secured, range(40), wait=True, objects=2000)
        publishers.close(30)
        subscriber.wait_for(40)
    assert frames_of(subscriber) == list(range(40)) and counts(secured) == (40, 0, 0, 0)
    assert "hunter2" not in str(publishers.stats())


@pytest.mark.parametrize("mistake", ["password", "certificate"])
def test_a_refused_connection_fails_the_messages(tmp_path, publishers, caplog, mistake):
    with Mosquitto(tmp_path, login=("me", "hunter2"), tls=True) as broker:
        url = broker.url().replace("hunter2", "hunter22")
        if mistake == "certificate":
            url = broker.url().partition("?")[0] + f"?ca={make_certificate(tmp_path)[0]}"
        files = connect(publishers, url, queue=4)
        send(files, range(50), wait=True)
        assert publishers.flush(30) and counts(files) == (0, 0, 50, 0)
        if mistake == "password":
            # Any other failure is tried three more times meanwhile.
            time.sleep(1)
            assert files.outbox.stats().connection_failures == 1
        else:
            wait_for(lambda: files.outbox.stats().connection_failures > 1)
        publishers.close(0)
    problem = "Not authorized" if mistake == "password" else "certificate is not trusted"
    assert problem in files.outbox.stats().last_error and said(caplog, problem) == 1
    assert "hunter2" not in caplog.text + str(publishers.stats())


def test_a_login_that_worked_is_tried_again_before_messages_fail(tmp_path, publishers):
    with Mosquitto(tmp_path, login=("me", "hunter2")) as broker:
        files = connect(publishers, broker.url())
        send(files, [0], wait=True)
        assert publishers.flush(30)
        passwords = next(tmp_path.glob("*/passwords"))
        accepted = passwords.read_text()
        broker.stop()
        passwords.write_text(accepted.replace("me:", "you:"))
        broker.start()
        send(files, [1], wait=True)
        wait_for(lambda: "Not authorized" in str(files.outbox.stats().last_error))
        broker.stop()
        passwords.write_text(accepted)
        broker.start()
        assert publishers.flush(30) and counts(files) == (2, 0, 0, 0)


def test_kafka_refuses_a_certificate_that_it_cannot_trust(tmp_path, publishers, capfd):
    # Any TLS server will do for a handshake, and the mock cluster is none.
    with Mosquitto(tmp_path, tls=True) as server:
        url = f"kafka://me:hunter2@127.0.0.1:{server.port}?sasl=scram-sha-512"
        files = connect(publishers, url, ca=make_certificate(tmp_path)[0], queue=4)
        send(files, range(20), wait=True)
        assert publishers.flush(30) and counts(files) == (0, 0, 20, 0)
    assert "certificate verify failed" in files.outbox.stats().last_error
    assert "hunter2" not in str(publishers.stats()) and not capfd.readouterr().err


def test_kafka_refuses_a_login_that_the_cluster_does_not_take(publishers):
    with KafkaCluster() as cluster:
        files = connect(publishers, cluster.url().replace("//", "//me:hunter2@"), queue=4)
        send(files, range(20), wait=True)
        assert publishers.flush(30) and counts(files) == (0, 0, 20, 0)
    assert "SASL" in files.outbox.stats().last_error and "hunter2" not in str(publishers.stats())


@pytest.mark.parametrize("limit", ["max_packet_size", "message_size_limit"])
def test_mqtt_messages_that_are_too_large_fail_alone(tmp_path, publishers, limit):
    with Mosquitto(tmp_path, settings=[f"{limit} 2000"]) as broker, broker.subscribe() as reader:
        files = connect(publishers, broker.url())
        for frame in range(6):
            send(files, [frame], wait=True, objects=100 if frame in (1, 4) else 1)
        assert publishers.flush(30) and counts(files) == (4, 0, 2, 0)
        # It announces the first limit. At the second it hangs up, so messages may come twice.
        assert bool(files.outbox.stats().connection_failures) == (limit == "message_size_limit")
        wait_for(lambda: 5 in frames_of(reader))
    assert list(dict.fromkeys(frames_of(reader))) == [0, 2, 3, 5]


def test_a_forbidden_mqtt_topic_fails_alone(tmp_path, publishers, caplog):
    (tmp_path / "acl").write_text("topic readwrite videoinfer/gate\n")
    with Mosquitto(tmp_path, settings=[f"acl_file {tmp_path}/acl"]) as broker:
        files = connect(publishers, broker.url(), queue=4)
        send(files, range(20), wait=True, source="vault")
        send(files, range(5), wait=True)
        send(files, [0], wait=True, source="x" * 70_000)
        assert publishers.flush(30) and counts(files) == (5, 0, 21, 0)
    assert said(caplog, "Not authorized") == 1


def test_what_kafka_refuses_for_good_fails_alone(publishers):
    produce, too_large, not_authorised = 0, 10, 29
    with KafkaCluster() as cluster, cluster.subscribe("cam.gate") as subscriber:
        cluster.fail_topic("cam.vault", not_authorised)
        cluster.fail_requests(produce, [too_large])
        files = connect(publishers, cluster.url("cam.{source}"), queue=4)
        send(files, [0], wait=True)
        assert publishers.flush(30) and "too large" in files.outbox.stats().last_error
        send(files, range(20), wait=True, source="vault")
        send(files, range(1, 6), wait=True)
        assert publishers.flush(30) and counts(files) == (5, 0, 21, 0)
        subscriber.wait_for(5)
    assert frames_of(subscriber) == [1, 2, 3, 4, 5]


def test_an_older_broker_that_hangs_up_on_a_message(tmp_path, publishers, caplog, monkeypatch):
    monkeypatch.setattr(publisher, "_FIRST_RETRY_SECONDS", 0.01)
    broker = Mosquitto(tmp_path, settings=["max_packet_size 2000"])
    with broker, broker.subscribe() as subscriber, old_mqtt_before(broker.port) as port:
        files = connect(publishers, f"mqtt://127.0.0.1:{port}")
        for frame in range(6):
            send(files, [frame], wait=True, objects=100 if frame == 2 else 1)
        assert publishers.flush(30) and counts(files) == (5, 0, 1, 0)
        publishers.close(0)
        wait_for(lambda: 5 in frames_of(subscriber))
    assert list(dict.fromkeys(frames_of(subscriber))) == [0, 1, 3, 4, 5]
    assert said(caplog, "hangs up on it") == 1


def test_a_record_that_is_not_json_fails_alone(broker, publishers):
    files = connect(publishers, broker.url())
    files.send(make_records(extras={0: {"attributes": {"a": {"b": object()}}}}), wait=True)
    send(files, [1], wait=True)
    assert publishers.flush(30) and counts(files) == (1, 0, 1, 0)
    assert "cannot be written as JSON" in files.outbox.stats().last_error


@pytest.mark.parametrize(
    "extra, library", [("mqtt", "paho.mqtt.client"), ("kafka", "confluent_kafka")]
)
def test_a_missing_library_names_its_extra(publishers, monkeypatch, extra, library):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"videoinfer.sinks.publishing.{extra}", raising=False)
    with pytest.raises(SettingsError, match=rf"its \[{extra}\] extra"):
        connect(publishers, f"{extra}://127.0.0.1:{free_port()}")
    assert publishers.stats() == {}


def test_a_ca_file_without_certificates_is_refused_at_once(tmp_path, publishers):
    (tmp_path / "ca.pem").write_text("not a certificate")
    with pytest.raises(SettingsError, match="PEM certificates"):
        connect(publishers, f"mqtts://127.0.0.1:{free_port()}", ca=tmp_path / "ca.pem")


class ListTransport(transport.Transport):
    """A further kind of destination."""

    received: ClassVar[list] = []

    def run(self):
        self._note_connected()
        while not self._should_stop():
            for message, payload in self._take(self._window):
                self.received.append((self._options.topic, payload))
                self._deliver([message])
            self._outbox.linger()


def test_a_further_transport_is_one_class_and_one_line(publishers, monkeypatch):
    monkeypatch.setitem(SCHEMES, "list", Scheme(f"{__name__}:ListTransport", 80))
    records = make_records(frames=2)
    connect(publishers, "list://nowhere/a/b").send(records, wait=True)
    assert publishers.flush(30)
    assert ListTransport.received == [("a/b", line) for line in encode_lines(records).splitlines()]
    assert publishers.stats()["list://nowhere:80/a/b"].delivered == 2
