"""Cameras for the benchmark: one process that sends a video to every client at 30 frames/s."""

import http.server
import io
import itertools
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import av


def _chunks(video: Path) -> list[bytes]:
    """MPEG-TS, cut after each frame."""
    buffer, ends, options = io.BytesIO(), [0], {"flush_packets": "1"}
    with av.open(video) as clip, av.open(buffer, "w", "mpegts", container_options=options) as out:
        stream = out.add_stream_from_template(clip.streams.video[0])
        for packet in clip.demux(video=0):
            if packet.size:
                packet.stream = stream
                out.mux(packet)
                ends.append(buffer.tell())
    content = buffer.getvalue()
    return [content[start:end] for start, end in itertools.pairwise(ends)]


def _serve(video: Path, ports: multiprocessing.Queue) -> None:
    chunks = _chunks(video)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response_only(200)
            self.end_headers()
            # Each has its own phase, in keyframes too.
            started = time.monotonic() + int(self.path[1:]) * 0.021
            with suppress(ConnectionError):
                for index, chunk in enumerate(chunks):
                    time.sleep(max(0, started + index / 30 - time.monotonic()))
                    self.wfile.write(chunk)

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as server:
        ports.put(server.server_port)
        server.serve_forever()


@contextmanager
def cameras(video: Path, count: int) -> Iterator[list[str]]:
    context = multiprocessing.get_context("spawn")
    ports = context.Queue()
    process = context.Process(target=_serve, args=(video, ports))
    process.start()
    try:
        port = ports.get(timeout=120)
        yield [f"http://127.0.0.1:{port}/{index}" for index in range(count)]
    finally:
        process.kill()
        process.join()
