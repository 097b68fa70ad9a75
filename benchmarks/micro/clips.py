"""The processor time that clips add to each live frame of 1080p30 at 4 Mbit/s.

    python -m benchmarks.micro.clips MODEL FOOTAGE [--seconds N] [--device cpu]

Decoding varies by more than clips cost, so two runs cannot be compared. Instead each call that
clips add is timed, on its own thread's clock, in a pipeline that plays a file in real time. They
thus run with the cold caches that they have in a server. The timers' own cost is taken off.

The cost is also given as a share of the rest of a frame's time. That is the time of Python's
threads, less the decoding and inference that a GPU would do.
"""

import argparse
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import videoinfer as vi
from videoinfer.engines.onnxruntime import SessionEngine
from videoinfer.media.decode.live.reader import FrameSequencer
from videoinfer.media.decode.packet_tap import PacketTap
from videoinfer.media.encode.clip_writer import ClipWriter
from videoinfer.runtime.sink_chain import SinkChain
from videoinfer.runtime.source import Source
from videoinfer.sinks.clips import ClipSink

from ..workload import encode

# The calls that only a graph with clips makes.
ADDED = {
    FrameSequencer: ["_tap_packet"],
    PacketTap: ["decoded", "shown"],
    SinkChain: ["put", "take_turn"],
    ClipSink: ["_flush"],
}
# The sink chain calls this for the source, which would do so without it.
NOT_ADDED = Source, "_deliver"
# Part of what is added, but other threads run meanwhile.
WITHOUT_GIL = ClipWriter, "_write"
# Decoding and inference.
ON_A_GPU = (FrameSequencer, "_send"), (SessionEngine, "_run_on_host")
FILE_NAMES = "camera.mp4", "camera.ts"
WARM_UP_FRAMES = 60


def python_seconds() -> float:
    """The processor time of Python's threads, and not of FFmpeg's or ONNX Runtime's own."""
    clocks = (time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate())
    return sum(map(time.clock_gettime, clocks))


def measure(model: str, video: Path, frames: int, device: str, *, has_events: bool) -> str:
    spent = Counter[str]()

    def timed(kind: str, function: Callable) -> Callable:
        def wrapper(*arguments: object) -> object:
            first, second = time.thread_time(), time.thread_time()
            try:
                return function(*arguments)
            finally:
                seconds, clock = time.thread_time() - second, second - first
                # An outermost timer leaves out its own read of the clock. An inner one is later
                # subtracted from an outer one, which has also counted the inner one's reads.
                spent[kind] += (
                    seconds - clock if kind in ("added", "outer") else seconds + 2 * clock
                )

        return wrapper

    # What one timer around another finds when there is nothing to time.
    nothing = timed("outer", timed("inner", lambda: None))

    def rule(frame) -> None:
        nothing()
        # One every 5 s, so that the clips never end.
        if has_events and frame.frame % 150 == 0:
            frame.emit("mark")

    def graph(stream) -> None:
        stream.infer(vi.model(model, size=64)).rule(rule)
        stream.clips()

    kinds = [("added", owner, name) for owner, names in ADDED.items() for name in names]
    kinds += [("on a GPU", *own) for own in ON_A_GPU]
    with tempfile.TemporaryDirectory() as out, ExitStack() as stack:
        for kind, owner, name in [*kinds, ("not added", *NOT_ADDED), ("writing", *WITHOUT_GIL)]:
            stack.enter_context(mock.patch.object(owner, name, timed(kind, getattr(owner, name))))
        pipeline = stack.enter_context(vi.Pipeline(vi.Graph(graph), device=device, out=out))
        pipeline.add_source(video, pace="loop")
        results = iter(pipeline)
        first = next(result.frame for result in results if result.frame >= WARM_UP_FRAMES)
        before, started = spent.copy(), python_seconds()
        count = next(result.frame for result in results if result.frame >= first + frames) - first
        whole, own = python_seconds() - started, spent - before
        [source] = pipeline.summary()["sources"].values()
    added = 1e6 * (own["added"] - own["not added"] - own["outer"] + own["inner"]) / count
    rest = 1e6 * (whole - own["on a GPU"]) / count - added
    return (
        f"{added:.0f} us a frame, {added - 1e6 * own['writing'] / count:.0f} under the GIL; "
        f"{added / rest:.1%} of the {rest:.0f} us that the rest of a frame takes here; "
        f"{source['sinks']['clips']['clips']} clip(s), {source['dropped']} frames dropped"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("footage", type=Path)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        mp4, ts = (encode(given.footage, Path(scratch, name), 120, bf="0") for name in FILE_NAMES)
        for title, video, has_events in [
            ("The ring alone", mp4, False),
            ("Continuous clips", mp4, True),
            ("Continuous clips, from start codes as over RTSP", ts, True),
        ]:
            work = given.model, video, 30 * given.seconds, given.device
            print(f"{title}: {measure(*work, has_events=has_events)}")


if __name__ == "__main__":
    main()
