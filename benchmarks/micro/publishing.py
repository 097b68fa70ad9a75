"""What publishing costs: `python -m benchmarks.micro.publishing URL [--rate N] [--busy SHARE]`.

Sends one-frame records of 96 sources at a steady rate, as live sources do, to a broker of yours.
"""

import argparse
import threading
import time

import numpy as np
import psutil

from videoinfer.results import plain_objects
from videoinfer.sinks.base import ResultBatch
from videoinfer.sinks.publishing import Publishers
from videoinfer.sinks.publishing.options import publish_options

SOURCES = 96


def record(number, objects):
    rows = np.random.default_rng(number).random((objects, 6)) * [900, 500, 1920, 1080, 1, 2]
    found = plain_objects(rows, np.array(["person", "car"], object), "yolov8n")
    found.tracker_id = np.arange(objects)
    return ResultBatch(
        f"cam{number}", [0], [0.04], 1920, 1080, found, [objects], {}, 0, [time.time()]
    )


def hold_gil(share, done):
    """Like a pipeline's threads: Python for a millisecond or less, then a call that releases."""
    while not done.is_set():
        until = time.perf_counter() + 0.001 * share
        while time.perf_counter() < until:
            pass
        time.sleep(0.001 * (1 - share))


def thread_seconds():
    (thread,) = [thread for thread in threading.enumerate() if "publish" in thread.name]
    (times,) = [item for item in psutil.Process().threads() if item.id == thread.native_id]
    return times.user_time + times.system_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--rate", type=int, default=3000, help="messages a second; 0 as for files")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--objects", type=int, default=10)
    parser.add_argument("--busy", type=float, default=0, help="another thread's share of the GIL")
    flags = parser.parse_args()

    records = [record(number, flags.objects) for number in range(SOURCES)]
    publishers, done = Publishers(), threading.Event()
    publisher = publishers.open(publish_options({"url": flags.url}, "url"))
    publisher.send(records[0], wait=True)
    if not publishers.flush(30):
        raise SystemExit("the broker does not answer")
    if flags.busy:
        threading.Thread(target=hold_gil, args=(flags.busy, done), daemon=True).start()

    sent, sending, longest, before, start = 0, 0.0, 0, thread_seconds(), time.monotonic()
    while (elapsed := time.monotonic() - start) < flags.seconds:
        due, began = int(elapsed * flags.rate) if flags.rate else sent + 100, time.thread_time()
        for number in range(sent, due):
            publisher.send(records[number % SOURCES], wait=not flags.rate)
        sent, sending = due, sending + time.thread_time() - began
        longest = max(longest, len(publisher.outbox))
        if flags.rate:
            time.sleep(0.002)
    publishers.flush(30)
    seconds, background = time.monotonic() - start, thread_seconds() - before
    done.set()
    publishers.close(0)
    stats = publisher.outbox.stats()
    print(
        f"{sent / seconds:.0f} messages/s, {stats.dropped} dropped, {stats.errors} errors, "
        f"longest queue {longest}; CPU for each: {sending / sent * 1e6:.1f} us in send, "
        f"{background / stats.delivered * 1e6:.1f} us on the publisher's thread"
    )


if __name__ == "__main__":
    main()
