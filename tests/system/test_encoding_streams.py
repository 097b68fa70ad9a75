"""Broadcasts to MediaMTX, and to servers that are dead or stalled, all on loopback."""

import contextlib
import itertools
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import quote

import av
import psutil
import pytest

from tests.support.cameras import PASSWORD, USER, MediaMtx
from tests.support.encoded import CODECS, noise, picture, seen, setup, steady, write
from tests.support.waiting import free_port, wait_for
from videoinfer.errors import SettingsError
from videoinfer.media.decode.live.packets import LiveTimeouts
from videoinfer.media.encode.live_writers import StreamWriter

# A busy machine costs no frame, and nothing that ends in a test's time has ended by a timeout.
LONG_TIMEOUTS = LiveTimeouts(
    open_seconds=900,
    read_seconds=900,
    catch_up_seconds=900,
    first_retry_seconds=0.02,
    max_retry_seconds=0.1,
)
LOCKED = [
    {"user": USER, "pass": PASSWORD, "permissions": [{"action": "publish"}]},
    {"user": "any", "permissions": [{"action": "read"}]},
]


@pytest.fixture(scope="module")
def server():
    with MediaMtx() as server:
        yield server


@pytest.fixture
def silent():
    """A server that is connected to, and never says a word."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}/a"


def muxer_processes():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("videoinfer.media.encode.muxer" in child.cmdline())
    return found


@pytest.fixture(autouse=True)
def _no_muxer_processes_left():
    yield
    assert not muxer_processes()


@contextlib.contextmanager
def publishing(url, timing=LONG_TIMEOUTS, draw=picture, **settings):
    """Broadcasts 25 frames/s, as a camera that runs four times too fast."""
    writer = StreamWriter(url, setup(**settings), paced=False, timing=timing)
    over = threading.Event()

    def feed():
        for number in itertools.count():
            writer.write(draw(number), 1000 + number / 25)
            if over.wait(0.01):
                return

    with ThreadPoolExecutor(1) as pool, contextlib.closing(writer):
        feeding = pool.submit(feed)
        try:
            yield writer
        finally:
            over.set()
            feeding.result()


def watch(url, count=12):
    """Frames from a keyframe on, once the server has the stream."""

    def attempt():
        options = {"rtsp_transport": "tcp", "analyzeduration": "100000", "fpsprobesize": "0"}
        with contextlib.suppress(av.FFmpegError), av.open(url, options=options, timeout=60) as feed:
            packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, feed.demux())
            frames = itertools.chain.from_iterable(packet.decode() for packet in packets)
            return [seen(frame) for frame in itertools.islice(frames, count)]

    frames = wait_for(attempt, pause=0.05)
    assert [(frame.number - frames[0].number) % 256 for frame in frames] == list(range(count))
    return frames


@pytest.mark.parametrize("protocol", ["rtsp", "rtmp"])
@pytest.mark.parametrize(("codec", "b_frames"), [*itertools.product(CODECS, [None]), ("h264", 2)])
def test_read_back(server, caplog, capfd, protocol, codec, b_frames):
    path = f"{protocol}-{codec}-{b_frames}"
    settings = {"codec": codec, "b_frames": b_frames, "keyframe_seconds": 0.4}
    with publishing(server.url(path, protocol), **settings) as writer:
        frames = watch(server.url(path, protocol if codec == "h264" else "rtsp"))
        assert writer._sender.connected
        assert (writer.dropped, writer.message) == (0, None)
    times = [frame.seconds - frames[1].seconds for frame in frames[1:]]
    # RTMP counts whole milliseconds.
    assert times == pytest.approx(steady(11), abs=0.0021)
    assert max(frame.colour_error for frame in frames) <= 5
    assert {frame.tags for frame in frames} == {(1, 1, 1, 1)}
    assert b_frames or not any(frame.is_b_frame for frame in frames)
    assert not caplog.records
    assert not capfd.readouterr().err


@pytest.mark.parametrize("protocol", ["rtsp", "rtmp"])
def test_a_server_that_is_late_and_then_restarts(caplog, protocol):
    server = MediaMtx()
    url = server.url("gate", protocol)
    with publishing(url, keyframe_seconds=0.4) as writer:
        for _ in range(2):
            wait_for(lambda: writer.message and not writer._sender.connected)
            dropped = writer.dropped
            wait_for(lambda: writer.dropped > dropped + 20)  # noqa: B023
            with server:
                watch(url)
                assert writer._sender.connected
                assert writer.message is None
    # Neither connection lasted for long enough to end the outage.
    [record] = caplog.records
    assert f"{url}: cannot publish (Connection refused)" in record.message


def test_a_return_is_logged_and_waits_for_no_keyframe(caplog):
    server = MediaMtx()
    timing = replace(LONG_TIMEOUTS, read_seconds=0.5)
    with publishing(server.url("gate"), timing, keyframe_seconds=600) as writer:
        wait_for(lambda: writer.dropped > 5)
        with server:
            wait_for(lambda: "publishing again" in caplog.text)
        wait_for(lambda: "the connection broke" in caplog.text)


def test_passwords(caplog):
    with MediaMtx(authInternalUsers=LOCKED) as server:
        query = f"b?user={USER}&pass={quote(PASSWORD)}"
        with (
            publishing(server.url("c", password="hunter2")) as refused,
            publishing(server.url("a", password=PASSWORD), keyframe_seconds=0.4),
            publishing(server.url(query, "rtmp"), keyframe_seconds=0.4),
        ):
            watch(server.url("a"))
            watch(server.url("b"))
            assert "401 Unauthorized" in wait_for(lambda: refused.message)
            assert "hunter2" not in str([child.cmdline() for child in muxer_processes()])
    assert "rtsp://***@127.0.0.1" in caplog.text
    assert "hunter2" not in caplog.text + refused.message


def test_a_bad_url():
    with pytest.raises(SettingsError, match="must start with one of rtsp://"):
        StreamWriter("file:///a.flv", setup(), paced=False)


def test_a_file_goes_out_whole_and_at_its_own_pace():
    """FFmpeg listens here, for MediaMTX keeps nothing for a reader who comes late."""
    port = free_port()
    url = f"rtmp://127.0.0.1:{port}/live/a"

    def receive():
        frames = []
        with av.open(url, options={"listen": "1"}, timeout=60) as feed:
            with contextlib.suppress(av.FFmpegError):
                for frame in feed.decode(video=0):
                    frames.append(seen(frame))
            return frames + [seen(frame) for frame in feed.streams.video[0].decode(None)]

    with ThreadPoolExecutor(1) as pool:
        receiving = pool.submit(receive)
        wait_for(lambda: port in [each.laddr.port for each in psutil.Process().net_connections()])
        timing = replace(LONG_TIMEOUTS, catch_up_seconds=0, queue_packets=2)
        writer = StreamWriter(url, setup(b_frames=2), paced=True, timing=timing)
        started, times = time.monotonic(), [*steady(10), 0.36, 1]
        write(writer, times)
        assert time.monotonic() - started >= 1
        writer.finish()
        frames = receiving.result()
    assert writer.dropped == 0
    assert [frame.number for frame in frames] == list(range(12))
    assert [f.seconds - frames[0].seconds for f in frames] == pytest.approx(times, abs=0.0011)


@pytest.mark.parametrize("protocol", ["rtsp", "rtmp"])
def test_a_silent_server_holds_up_nothing(silent, protocol):
    timing = replace(LONG_TIMEOUTS, queue_packets=8)
    writer = StreamWriter(f"{protocol}://{silent}", setup(), paced=False, timing=timing)
    write(writer, steady(40))
    assert 31 <= writer.dropped <= 39
    wait_for(lambda: any(len(child.net_connections()) for child in muxer_processes()))
    writer.close()
    assert (writer.dropped, writer._sender.connected) == (40, False)


def test_a_silent_server_is_given_up(silent, caplog):
    with publishing(f"rtsp://{silent}", replace(LONG_TIMEOUTS, open_seconds=0.1)) as writer:
        assert "the server does not respond" in wait_for(lambda: writer.message)
        tried = set()
        wait_for(lambda: tried.update(child.pid for child in muxer_processes()) or len(tried) > 1)
    assert len(caplog.records) == 1


def test_a_server_that_stops_reading():
    size, timing = (640, 360), replace(LONG_TIMEOUTS, read_seconds=0.5, catch_up_seconds=0.1)
    frames = [noise(number, size) for number in range(2)]
    settings = {"size": size, "preset": "ultrafast", "keyframe_seconds": 0.01}
    with (
        MediaMtx() as server,
        publishing(
            server.url("a"), timing, lambda number: frames[number % 2], **settings
        ) as writer,
    ):
        wait_for(lambda: writer._sender.connected)
        psutil.Process(server._process.pid).suspend()
        wait_for(lambda: not writer._sender.connected)
        assert "the server does not respond" in writer.message
        assert writer.dropped


@pytest.mark.parametrize("call", [lambda it: it.write(picture(1), 900), StreamWriter.finish])
def test_interrupting(silent, call):
    writer = StreamWriter(f"rtsp://{silent}", setup(), paced=True, timing=LONG_TIMEOUTS)
    with ThreadPoolExecutor(1) as pool, contextlib.closing(writer):
        writer.write(picture(0), 0)
        waiting = pool.submit(call, writer)
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        writer.interrupt()
        waiting.result(60)
