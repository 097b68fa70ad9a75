"""Driving publishers without a pipeline."""

from tests.support.records import make_records
from videoinfer.sinks.publishing.options import publish_options


def connect(publishers, url, **options):
    return publishers.open(publish_options({"url": url, **options}, "test"))


def attach(publishers, source, *urls, **options):
    """As a source does when it starts. Gives its publishers."""
    wanted = [publish_options({"url": url, **options}, "test") for url in urls]
    return publishers.attach(source, wanted)


def send(to, frames, *, wait, source="gate", objects=2):
    for frame in frames:
        to.send(make_records(source, frame, objects=objects), wait=wait)


def alert(to, frames, *, wait=False, source="gate"):
    for frame in frames:
        extras = {0: {"events": [{"type": "linger", "track_id": frame}]}}
        to.send(make_records(source, frame, extras=extras), wait=wait)


def counts(of):
    """Delivered, dropped, errors and queued, once they are seen to add up."""
    stats = of.outbox.stats()
    parts = stats.delivered, stats.dropped, stats.errors, stats.queued
    assert sum(parts) == stats.sent
    return parts


def frames_of(subscriber, source="gate"):
    return [record["frame"] for record in subscriber.records() if record["source"] == source]


def said(caplog, words):
    return sum(words in message for message in caplog.messages)
