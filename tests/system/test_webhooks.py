"""Webhooks, against an HTTP server on loopback."""

import json
import logging
import threading
import time
from email.utils import formatdate

import httpx2
import pytest

from tests.support.brokers import Receiver, make_certificate
from tests.support.publishing import alert, connect, counts, frames_of, send
from tests.support.records import make_records
from tests.support.waiting import wait_for
from videoinfer.sinks.jsonl import encode_lines
from videoinfer.sinks.publishing import Publishers, pool, publisher, webhook

pytestmark = pytest.mark.timeout(90)


@pytest.fixture
def receiver():
    with Receiver() as running:
        yield running


@pytest.fixture
def publishers(tmp_path, monkeypatch):
    monkeypatch.setattr(publisher, "_FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(pool, "_SPOOL_SECONDS", 0.05)
    opened = Publishers()
    opened.store_events_in(tmp_path / "out")
    yield opened
    opened.close(0)


def in_turn(*answers):
    """For `Receiver.answer`. After these it accepts everything."""
    left = list(answers)
    return lambda request: left.pop(0) if left else (204, {})


def test_each_record_is_posted_and_no_secret_is_shown(receiver, publishers, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    target = "/hooks/hunter2%2Fa?queue=hunter2+b&to=c%40d&e"
    url = receiver.url(target[1:]).replace("//", "//me:hunter2@") + "#header=X-Key:%20hunter2"
    hook, records = connect(publishers, url), make_records(frames=2)
    hook.send(records, wait=True)
    assert publishers.flush(30)
    assert receiver.messages == [(target, x, None) for x in encode_lines(records).splitlines()]
    _, headers = receiver.requests[0]
    assert headers["content-type"] == "application/json" and headers["x-key"] == "hunter2"
    assert headers["authorization"] == "Basic bWU6aHVudGVyMg=="

    receiver.stop()
    alert(hook, [2])
    wait_for(lambda: hook.outbox.stats().last_error)
    publishers.close(0)
    assert list(publishers.stats()) == [f"http://***@127.0.0.1:{receiver.port}/***"]
    stored = [(path, path.read_text()) for path in tmp_path.rglob("*") if path.is_file()]
    assert len(stored) == 2
    assert "hunter2" not in f"{caplog.text} {publishers.stats()} {stored} {hook.options}"


def test_events_chooses_records_and_their_events(receiver, publishers):
    kinds = [["enter"], [], ["cross", "linger", "leave"]]
    extras = {at: {"events": [{"type": kind} for kind in own]} for at, own in enumerate(kinds)}
    records = make_records(frames=4, extras=extras)
    connect(publishers, receiver.url() + "#events=linger,cross").send(records, wait=True)
    assert publishers.flush(30)
    [record] = receiver.records()
    assert record["frame"] == 2 and len(record["objects"]) == 2
    assert record["events"] == [{"type": "cross"}, {"type": "linger"}]
    assert len(records.extras[2]["events"]) == 3


def test_a_busy_receiver_is_tried_again_and_a_refused_message_is_not(receiver, publishers):
    statuses = 500, 503, 429, 408, 200, 400, 413, 422
    receiver.answer = in_turn(*[(status, {}) for status in statuses])
    alert(hook := connect(publishers, receiver.url()), range(5))
    assert publishers.flush(30) and counts(hook) == (2, 0, 3, 0)
    assert frames_of(receiver) == [0, 4] and "422" in hook.outbox.stats().last_error


@pytest.mark.parametrize(("status", "arrive"), [(500, [0, 3]), (503, [0, 1, 2, 3])])
def test_a_message_that_always_fails_is_given_up(receiver, publishers, monkeypatch, status, arrive):
    def answer(request):
        is_bad = json.loads(request.body)["frame"] in (1, 2) and len(receiver.requests) < 20
        return status if is_bad else 204, {}

    monkeypatch.setattr(publisher, "_MAX_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(webhook, "_PROBE_EVERY", 2)
    receiver.stop()
    alert(hook := connect(publishers, receiver.url()), range(4))
    receiver.answer = answer
    receiver.start()
    assert publishers.flush(30) and frames_of(receiver) == arrive
    assert counts(hook) == (len(arrive), 0, 4 - len(arrive), 0)


def test_a_receiver_that_fails_on_everything_loses_nothing(receiver, publishers, monkeypatch):
    monkeypatch.setattr(publisher, "_MAX_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(webhook, "_PROBE_EVERY", 2)
    receiver.stop()
    alert(hook := connect(publishers, receiver.url()), range(4))
    # It recovers just as the second is tried in place of the first.
    receiver.answer = in_turn(*[(500, {})] * 5)
    receiver.start()
    assert publishers.flush(30) and counts(hook) == (4, 0, 0, 0)
    assert frames_of(receiver) == [1, 0, 2, 3]


def test_retry_after_is_obeyed(receiver, publishers):
    receiver.answer = in_turn((429, {"retry-after": "1"}))
    started = time.monotonic()
    alert(connect(publishers, receiver.url()), [0])
    assert publishers.flush(30) and time.monotonic() - started >= 1
    assert 50 < webhook._retry_after(formatdate(time.time() + 120, usegmt=True)) <= 120
    assert [webhook._retry_after(text) for text in ("9" * 400, "soon", "-1", "")] == [600, 0, 0, 0]


@pytest.mark.parametrize("status", [401, 404, 302, 303, 307])
def test_events_wait_while_the_url_or_login_is_wrong(receiver, publishers, status):
    with Receiver() as other:
        receiver.answer = lambda request: (status, {"location": other.url()})
        hook = connect(publishers, receiver.url(), headers={"Authorization": "Bearer x"})
        alert(hook, [0])
        send(hook, [1], wait=True)
        alert(hook, [2])
        assert publishers.flush(30) and counts(hook) == (0, 0, 1, 2)
        assert str(status) in hook.outbox.stats().last_error
        receiver.answer = in_turn()
        wait_for(lambda: frames_of(receiver) == [0, 2])
        assert not other.requests


def test_a_redirect_within_the_receiver_gets_the_same_post(receiver, publishers):
    receiver.answer = in_turn((307, {"location": "/hook/"}), (308, {"location": "new"}))
    alert(connect(publishers, receiver.url(), headers={"X-Key": "k"}), [0])
    assert publishers.flush(30) and frames_of(receiver) == [0]
    assert receiver.messages[0].topic == "/hook/new" and receiver.requests[2][1]["x-key"] == "k"


def test_a_certificate_is_verified_and_its_events_wait_for_the_right_ca(tmp_path, publishers):
    certificate = make_certificate(tmp_path)
    with Receiver(certificate) as receiver:
        alert(wary := connect(publishers, receiver.url()), [0])
        assert publishers.flush(30) and "not trusted" in wary.outbox.stats().last_error
        publishers.retain([trusting := connect(publishers, receiver.url(), ca=certificate[0])])
        publishers.attach("gate", [trusting.options])
        alert(trusting, [1])
        assert publishers.flush(30) and frames_of(receiver) == [0, 1]
    wait_for(lambda: counts(wary) == (0, 0, 0, 0))
    assert counts(trusting) == (2, 0, 0, 0)


def test_a_receiver_that_hangs_or_never_ends_holds_up_nothing(receiver, publishers, monkeypatch):
    def answer(request):
        frame = json.loads(request.body)["frame"]
        if frame == 0:
            request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                request.wfile.write(bytes(4096))
        released.wait()
        return 500, {}

    monkeypatch.setattr(webhook, "_TIMEOUT", httpx2.Timeout(30, read=0.3))
    receiver.answer, released = answer, threading.Event()
    alert(hook := connect(publishers, receiver.url()), [0, 1])
    wait_for(lambda: counts(hook)[0] and "does not answer" in str(hook.outbox.stats().last_error))
    publishers.close(0)
    released.set()
    assert counts(hook) == (1, 0, 0, 1)


def test_a_proxy_is_used_for_other_machines_only(monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy:3128")
    monkeypatch.setenv("no_proxy", "inside.example")
    hosts = "outside.example", "a.inside.example", "127.0.0.1:8443"
    found = [webhook._proxy(httpx2.URL(f"https://{host}/")) for host in hosts]
    assert found == ["http://proxy:3128", None, None]
