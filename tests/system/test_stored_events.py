"""Events that wait on disk. Each `Publishers` stands for a process that has the same folder."""

import errno
import json
import os
import re
import shutil
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.brokers import KafkaCluster, Mosquitto, Receiver
from tests.support.publishing import alert, attach, connect, counts, frames_of, said, send
from tests.support.records import make_records
from tests.support.waiting import wait_for
from videoinfer.sinks.jsonl import encode_lines
from videoinfer.sinks.publish import _id_seed
from videoinfer.sinks.publishing import Publishers, messages, outbox, pool, publisher
from videoinfer.sinks.publishing.messages import add_event_ids
from videoinfer.sources.spec import SourceSpec

pytestmark = pytest.mark.timeout(90)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def start(out, monkeypatch):
    def started(folder=out):
        stack.callback((publishers := Publishers()).close, 0)
        publishers.store_events_in(folder)
        return publishers

    monkeypatch.setattr(pool, "_SPOOL_SECONDS", 0.05)
    monkeypatch.setattr(publisher, "_MAX_RETRY_SECONDS", 0.1)
    with ExitStack() as stack:
        yield started


@pytest.fixture
def away():
    """A receiver that has yet to start."""
    yield (receiver := Receiver())
    receiver.stop()


def stored_files(out):
    # Unlike rglob, this passes over a folder that is deleted meanwhile.
    found = os.walk(out / ".videoinfer/spool")
    return sorted(Path(folder, name) for folder, _, names in found for name in names)


@pytest.mark.parametrize("kind", ["mqtt", "kafka"])
def test_a_backlog_outlasts_a_restart_and_records_do_not(start, tmp_path, out, caplog, kind):
    with (
        Mosquitto(tmp_path) if kind == "mqtt" else KafkaCluster() as broker,
        broker.subscribe() as subscriber,
    ):
        broker.stop()
        old = connect(first := start(), broker.url(), queue=4)
        for frame in range(0, 4000, 2):
            alert(old, [frame])
            send(old, [frame + 1], wait=False)
        first.close(0)
        assert counts(old) == (0, 2000, 0, 2000) and old.outbox.stats().stored == 2000
        assert said(caplog, "2000 events wait in") == 1

        new = connect(second := start(), broker.url())
        send(new, [4000], wait=False)
        alert(new, [4001])
        send(new, [4002], wait=False)
        broker.start()
        assert second.flush(60) and counts(new) == (2003, 0, 0, 0)
        subscriber.wait_for(2003)
    assert frames_of(subscriber) == [*range(0, 4000, 2), 4000, 4001, 4002]
    wait_for(lambda: not stored_files(out))


def test_a_batch_s_event_is_stored_while_its_other_records_are_sent(start, away, monkeypatch):
    def encode_together(records):
        both.wait(30)
        return encode_lines(records)

    both = threading.Barrier(2)
    monkeypatch.setattr(messages, "encode_lines", encode_together)
    away.start()
    hook = connect(publishers := start(), away.url())
    hook.send(make_records(frames=2, extras={1: {"events": [{"type": "cross"}]}}), wait=True)
    assert publishers.flush(30) and frames_of(away) == [0, 1]
    assert not hook.outbox.stats().last_error


def test_without_a_folder_records_never_push_out_an_event(start, away):
    live = connect(publishers := start(None), away.url(), queue=4)
    alert(live, range(2))
    send(live, range(2, 50), wait=False)
    alert(live, [50])
    send(live, [51], wait=False)
    away.start()
    assert publishers.flush(30) and frames_of(away) == [0, 1, 50, 51]


def test_a_camera_s_events_stay_in_order_as_it_moves_between_workers(start, away):
    def answer(request):
        return 204 if is_open or json.loads(request.body)["frame"] > 1 else 503, {}

    workers = [start() for _ in range(3)]
    hooks, is_open, away.answer = [connect(own, away.url()) for own in workers], False, answer
    away.start()
    for turn, worker in enumerate([0, 1, 0, 2]):
        attach(workers[worker], "gate", away.url())
        alert(hooks[worker], [2 * turn, 2 * turn + 1])
    # One of them dies, and another takes over what it had.
    workers[2].close(0)
    wait_for(lambda: hooks[0].outbox.stored + hooks[1].outbox.stored == 8)
    wait_for(lambda: len(away.requests) > 4)
    is_open = True
    away.wait_for(8)
    assert frames_of(away) == list(range(8))


def test_order_outlasts_a_move_and_a_change_of_token(start, away):
    def hook(worker, token):
        worker.retain([new := connect(worker, away.url(), headers={"X-Token": token})])
        return new

    away.answer = lambda request: (204 if request.headers["x-token"] == "new" else 503, {})
    holder, runner = start(), start()
    alert(hook(holder, "old"), [0, 1])
    runner.attach("gate", [hook(runner, "old").options])
    runner.attach("gate", [(new := hook(runner, "new")).options])
    alert(new, [2])
    away.start()
    away.wait_for(3)
    assert frames_of(away) == [0, 1, 2]


def test_an_event_that_comes_during_the_stop_waits_too(start, away):
    late = connect(first := start(), away.url())
    first.close(0)
    alert(late, [0])
    away.start()
    connect(second := start(), away.url())
    assert second.flush(30) and frames_of(away) == [0] and counts(late) == (0, 0, 0, 1)


def test_a_refused_password_keeps_events_for_the_right_one(start, tmp_path, out):
    with Mosquitto(tmp_path, login=("me", "hunter2")) as broker, broker.subscribe() as subscriber:
        for frame, login in enumerate(["me:hunter3", "you:hunter2"]):
            url = broker.url().replace("me:hunter2", login)
            [wrong] = attach(publishers := start(), "gate", url)
            alert(wrong, [frame], wait=True)
            # A file job goes on, and ends.
            assert publishers.flush(30) and wrong.outbox.stats().errors == 0
            publishers.close(30)
        assert "hunter" not in "".join(path.read_text() for path in stored_files(out))
        right = connect(publishers := start(), broker.url())
        publishers.expect_file("gate", [right.options])
        publishers.close(30)
        subscriber.wait_for(2)
    assert frames_of(subscriber) == [0, 1] and counts(right) == (2, 0, 0, 0)
    assert not stored_files(out)


def test_each_token_gets_its_own_events_back(start, away):
    def hook(publishers, token):
        return connect(publishers, away.url(f"hook?token={token}"))

    first = start()
    for name in "abc":
        alert(hook(first, name), [0], source=name)
    first.close(0)
    workers = start(), start()
    placed = {"b": (workers[0], "b"), "a": (workers[1], "a"), "c": (workers[1], "corrected")}
    hooks = {name: hook(*place) for name, place in placed.items()}
    for name in "acb":
        placed[name][0].attach(name, [hooks[name].options])
    away.start()
    away.wait_for(3)
    found = {json.loads(m.payload)["source"]: m.topic.partition("=")[2] for m in away.messages}
    assert found == {name: token for name, (_, token) in placed.items()}


@pytest.mark.parametrize("login", ["//{}:key@", "//api:{}@"])
@pytest.mark.parametrize("source", ["gate", "door"])
def test_one_login_never_gets_the_backlog_of_another(start, away, out, caplog, source, login):
    gone, stays = (away.url().replace("//", login.format(name)) for name in ("gone", "stays"))
    [first] = attach(before := start(), "gate", gone)
    alert(first, [0])
    attach(before, source, stays, *[gone] * (source == "gate"))
    alert(first, [1])
    before.close(0)
    away.start()
    [second] = attach(after := start(), source, stays)
    alert(second, [2], source=source)
    after.expect_file(source, [second.options])
    after.close(30)
    assert [record["frame"] for record in away.records()] == [2]
    assert said(caplog, "2 events for http://***@") == 1


def test_a_retired_publisher_goes_on_until_its_events_are_delivered(start, away, monkeypatch):
    monkeypatch.setattr(publisher, "_RETIRED_FLUSH_SECONDS", 0)
    monkeypatch.setattr(publisher, "_QUIET_SECONDS", 0)
    alert(old := connect(publishers := start(), away.url()), range(3))
    publishers.retain([])
    failures = old.outbox.stats().connection_failures
    wait_for(lambda: old.outbox.stats().connection_failures > failures + 1)
    away.start()
    old.join(30)
    assert old.is_idle and frames_of(away) == [0, 1, 2]


@pytest.mark.parametrize("restarts", [True, False])
def test_events_for_a_mistyped_url_are_kept_until_they_are_moved(
    start, away, caplog, monkeypatch, restarts
):
    monkeypatch.setattr(pool, "_REPORT_SECONDS", 0)
    away.answer = lambda request: (204 if request.path == "/new" else 503, {})
    away.start()
    alert(connect(publishers := start(), away.url("old")), range(3))
    if restarts:
        publishers.close(0)
        publishers = start()
    publishers.retain(attach(publishers, "gate", away.url("new")))
    wait_for(lambda: said(caplog, "3 events for http://"))
    assert not away.messages
    shutil.move(*re.search(r"wait in (\S+), .* move it into (\S+)", caplog.text).groups())
    away.wait_for(3)
    assert frames_of(away) == [0, 1, 2]
    wait_for(lambda: sum(own.sent for own in publishers.stats().values()) == 3)


def test_past_the_limit_a_camera_loses_its_oldest_and_a_file_nothing(
    start, away, out, caplog, monkeypatch
):
    monkeypatch.setattr(outbox, "MAX_STORED_BYTES", 5 * 4096)
    publishers = start()
    live, files = (connect(publishers, away.url(path)) for path in ("live", "files"))
    alert(live, range(20))
    alert(files, range(20), wait=True, source="file")
    assert counts(live) == (0, 15, 0, 5) and counts(files) == (0, 0, 0, 20)
    assert len(stored_files(out)) == 2 * (5 + 1) and said(caplog, "oldest are deleted") == 2
    away.start()
    assert publishers.flush(30) and frames_of(away, "file") == list(range(20))
    # One that was in flight at the time may have been spared.
    assert frames_of(away)[1:] == list(range(16, 20))


def test_a_full_disk_and_a_deleted_folder(start, away, out, caplog, monkeypatch):
    def full(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    alert(hook := connect(publishers := start(), away.url()), [0])
    shutil.rmtree(out)
    wait_for(lambda: not hook.outbox.stored)
    alert(hook, [1])
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        alert(hook, [2, 3])
    alert(hook, [4])
    assert said(caplog, "No space left on device. Events wait in memory") == 1
    assert hook.outbox.stored == 2 and len(stored_files(out)) == 3
    away.start()
    assert publishers.flush(30) and frames_of(away) == [1, 2, 3, 4]


def test_an_id_tells_a_repeat_and_nothing_else(out, tmp_path):
    def ids(content=b"video", folder=out, name="gate", frame=0, speed=1.0, is_live=False):
        (path := tmp_path / "a.mp4").write_bytes(content)
        source = SimpleNamespace(spec=SourceSpec(name, path, pace="loop" if is_live else None))
        events = [{"type": "cross", "track_id": track, "speed_kmh": speed} for track in (1, 1, 2)]
        records = make_records(name, frame, extras={0: {"events": events}})
        add_event_ids(records, _id_seed(source, folder))
        return [event["event_id"] for event in events]

    assert ids() == ids(speed=1.1)
    others = {"content": b"other"}, {"folder": tmp_path}, {"name": "door"}, {"frame": 1}
    unrepeatable = [{"is_live": True}, {"folder": None}] * 2
    found = [own for change in ({}, *others, *unrepeatable) for own in ids(**change)]
    assert len(set(found)) == len(found) == 27
