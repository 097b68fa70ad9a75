"""Network sources, against MediaMTX and small web servers on loopback."""

import contextlib
import gc
import http.server
import logging
import shutil
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace

import av
import numpy as np
import psutil
import pytest

from tests.conftest import ROOT, need
from tests.support.cameras import (
    LOOP,
    PASSWORD,
    USER,
    Camera,
    HttpCamera,
    MediaMtx,
    shown_index,
    web_server,
)
from tests.support.clips import Clip
from tests.support.live_reading import LENIENT, taking
from tests.support.waiting import free_port, wait_for

MJPEG = replace(LOOP, codec="mjpeg", pixel_format="yuvj420p", full_range=True, container="avi")
WIDE_HEVC = replace(LOOP, size=(480, 272), codec="libx265")


@pytest.fixture(scope="module")
def server():
    with MediaMtx() as server:
        yield server


def check_unbroken(frames, clip=LOOP):
    """They start at a keyframe, and none is missing, repeated or misnumbered."""
    shown = [shown_index(clip, frame.picture) for frame in frames]
    assert clip.codec == "mjpeg" or shown[0] % 12 == 0
    assert shown == [(shown[0] + step) % clip.frames for step in range(len(frames))]
    assert [frame.number - frames[0].number for frame in frames] == list(range(len(frames)))


@pytest.mark.parametrize("protocol", ["rtsp", "rtsp#udp", "rtmp", "hls"])
def test_each_protocol_gives_every_frame_from_a_keyframe_on(server, protocol):
    protocol, mark, flag = protocol.partition("#")
    path = protocol + flag
    with Camera(server.url(path)), taking(server.url(path, protocol) + mark + flag) as taker:
        frames, reader = taker.more(20), taker.reader
        assert (reader.state, reader.message, reader.sequencer.decoder) == (
            "running",
            None,
            "software",
        )
        assert (reader.sequencer.dropped, reader.sequencer.failed, reader.reconnects) == (0, 0, 0)
        has_udp = bool(psutil.Process().net_connections("udp"))
    assert has_udp == (flag == "udp")
    check_unbroken(frames)
    assert (frames[0].number, frames[0].seconds) == (0, 0)
    np.testing.assert_allclose(np.diff([frame.seconds for frame in frames]), 0.04, atol=0.002)
    assert frames[0].wall_time - time.time() == pytest.approx(
        frames[0].due - time.monotonic(), abs=1
    )
    if protocol == "hls":
        assert min(np.diff([frame.due for frame in frames])) > 0.03


@pytest.mark.parametrize(
    ("muxer", "clip"),
    [("mpegts", replace(LOOP, b_frames=2)), ("flv", LOOP), ("mpjpeg", MJPEG)],
    ids=["mpegts", "flv", "mpjpeg"],
)
def test_http_stream_joined_between_keyframes(muxer, clip):
    with HttpCamera(clip, muxer, first=7) as camera, taking(camera.url) as taker:
        frames = taker.more(15)
        assert taker.reader.sequencer.dropped == taker.reader.sequencer.failed == 0
    check_unbroken(frames, clip)
    assert shown_index(clip, frames[0].picture) == (7 if muxer == "mpjpeg" else 12)
    assert frames[0].number == 0


def test_a_stream_that_comes_in_lumps_is_spread_out():
    with HttpCamera(lump=15) as camera, taking(camera.url) as taker:
        frames = taker.more(48)
    check_unbroken(frames)
    assert min(np.diff([frame.due for frame in frames[28:]])) > 0.03


def test_camera_is_down_at_first_then_killed_and_back_in_another_format(server, caplog):
    camera = Camera(server.url("restart"))
    with taking(camera.url) as taker:
        reader = taker.reader
        taker.until(lambda: reader.message)
        assert reader.state == "connecting" and "404" in reader.message
        with camera:
            taker.more(5)
            assert (reader.state, reader.message, reader.reconnects) == ("running", None, 0)
        taker.until(lambda: reader.state == "reconnecting" and not reader.queued)
        before = list(taker.frames)
        camera.clip = WIDE_HEVC
        with camera:
            after = taker.more(5)
            assert (reader.state, reader.message, reader.reconnects) == ("running", None, 1)
            lines = [record.getMessage() for record in caplog.records]
    check_unbroken(before)
    check_unbroken(after, WIDE_HEVC)
    assert (after[0].picture.format.width, after[0].picture.format.height) == WIDE_HEVC.size
    assert after[0].number == before[-1].number + 1
    outage = after[0].due - before[-1].due
    assert after[0].seconds - before[-1].seconds == pytest.approx(outage, abs=0.05)
    assert ["trying again" in line for line in lines] == [True, False, True, False]


@pytest.mark.parametrize("kind", ["rtsp", "audio goes on", "audio begins"])
def test_a_stalled_camera_counts_as_lost(server, kind, caplog):
    camera = Camera(server.url("stall")) if kind == "rtsp" else HttpCamera(sound=True)
    if kind == "audio begins":
        camera = HttpCamera(muxer="flv", sound="late")
    with camera, taking(camera.url) as taker:
        reader = taker.reader
        taker.more(3)
        camera.stall()
        taker.until(lambda: reader.state == "reconnecting" and not reader.queued)
        assert "no video came for 1.5 s" in caplog.text
        camera.resume()
        check_unbroken(taker.more(5))
        assert reader.reconnects == 1 and reader.message is None


def test_rtsp_is_read_without_the_gil_until_too_many_threads_linger(server, monkeypatch):
    def timeout():
        return taker.reader._packets._watched.container.read_timeout

    monkeypatch.setattr("videoinfer.media.decode.live.camera._MAX_ABANDONED", 1)
    with Camera(server.url("linger")) as camera, taking(camera.url) as taker:
        taker.more(3)
        assert timeout() is None
        camera.stall()
        taker.until(lambda: taker.reader.state == "reconnecting" and not taker.reader.queued)
        taker.until(lambda: taker.reader._packets._watched)
        assert timeout() == LENIENT.read_seconds
        camera.resume()
        check_unbroken(taker.more(5))


@pytest.mark.parametrize("kind", ["rtsp", "http", "audio goes on"])
def test_a_stopped_camera_does_not_wait_for_its_blocked_read(server, kind):
    camera = Camera(server.url("stop")) if kind == "rtsp" else HttpCamera(sound=kind != "http")
    with camera, taking(camera.url, replace(LENIENT, read_seconds=3)) as taker:
        reader = taker.reader
        taker.more(1)
        camera.stall()
        time.sleep(0.2)
        reader.stop()
        assert taker.take() == [] and reader.ended
        reader.close()
        assert not reader.join(0)
        if kind == "rtsp":
            # RTCP keeps its read alive until the session expires.
            camera.resume()
        assert reader.join(5) and reader.message is None and not reader.queued


def test_a_playlist_under_another_name_gets_the_longer_timeout(tmp_path):
    playlist = write_playlist(tmp_path, replace(LOOP, frames=24))
    playlist.write_text(playlist.read_text().replace("#EXT-X-ENDLIST", ""))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(playlist) if path == "/live" else super().translate_path(path)

        def guess_type(self, path):
            return "application/vnd.apple.mpegurl"

    timeouts = replace(LENIENT, read_seconds=600, playlist_seconds=0.4)
    with web_server(Handler, directory=tmp_path) as url, taking(f"{url}/live", timeouts) as taker:
        taker.until(lambda: taker.reader.message == "no video came for 0.4 s")


@pytest.fixture
def silent_port():
    """Connections to it succeed, and nothing more happens."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.parametrize("scheme", ["rtsp", "rtmp", "http", "https"])
def test_opening_times_out(scheme, silent_port):
    timeouts = replace(LENIENT, open_seconds=0.2, read_seconds=600)
    with taking(f"{scheme}://127.0.0.1:{silent_port}/a/b", timeouts) as taker:
        taker.until(lambda: taker.reader.message)
        assert "within 0.2 s" in taker.reader.message and not taker.reader.ended


@pytest.mark.parametrize("state", ["connecting", "running"])
def test_process_exits_cleanly_while_cameras_are_blocked(server, silent_port, state):
    url = server.url("exit") if state == "running" else f"rtsp://127.0.0.1:{silent_port}/a"
    script = f"""
import ctypes, time
from videoinfer.media.decode.live.packets import Timer
from videoinfer.media.decode.live.reader import LiveReader
from videoinfer.media.decode.session import DecodeOptions
for _ in range(10):
    reader = LiveReader("{url}", DecodeOptions(), on_ready=lambda: None, timer=Timer())
    time.sleep(0.01)
while reader.state != "{state}":
    time.sleep(0.01)
# As a GPU's driver does, this keeps the process alive for a while after Python has gone.
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(300_000), None)
"""
    with Camera(server.url("exit")):
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_password_opens_the_camera_and_shows_nowhere(server, caplog):
    caplog.set_level(logging.DEBUG)
    as_typed = server.url("locked").replace("//", f"//{USER}:{PASSWORD}@")
    with Camera(server.url("locked")):
        with taking(as_typed) as taker:
            check_unbroken(taker.more(2))
        with taking(server.url("locked", password="wr0ngPw")) as taker:
            taker.until(lambda: taker.reader.message and caplog.text)
            assert "401" in taker.reader.message and not taker.frames
            seen = f"{taker.reader.message} {taker.reader!r} {threading.enumerate()} {caplog.text}"
    assert "rtsp://***@127.0.0.1" in seen
    assert "wr0ngPw" not in seen and "s3cr" not in seen


def test_a_certificate_is_checked_unless_the_url_says_not_to(tmp_path, monkeypatch):
    need(shutil.which("openssl"), "openssl is not installed")
    key, certificate, port = str(tmp_path / "key"), str(tmp_path / "certificate"), free_port()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost".split()
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = {"rtspEncryption": "optional", "rtspServerKey": key, "rtspServerCert": certificate}
    url = f"rtsps://localhost:{port}/tls"

    def outcome(url):
        with taking(url) as taker:
            taker.until(lambda: taker.frames or taker.reader.message)
            return taker.reader.message

    with (
        MediaMtx(**tls, rtspsAddress=f"127.0.0.1:{port}", rtspTransports=["tcp"]) as server,
        Camera(server.url("tls")),
    ):
        assert "certificate" in outcome(url)
        assert outcome(f"{url}#unverified") is None
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        assert outcome(url) is None


def test_queue_is_bounded_when_nothing_is_taken():
    timeouts = replace(LENIENT, queue_bytes=1500)
    with HttpCamera() as camera, taking(camera.url, timeouts) as taker:
        wait_for(lambda: camera.sent > 30 and taker.reader.queued)
        assert taker.reader.queued < 20
        taker.until(lambda: taker.reader.sequencer.dropped)
        taker.more(3)
    assert taker.reader.sequencer.failed == 0
    for frame in taker.frames:
        assert shown_index(LOOP, frame.picture) == frame.number % 48


def write_playlist(folder, clip):
    source = av.open(clip.write(folder / "clip.mp4"))
    options = {"hls_time": "0.2", "hls_list_size": "0"}
    with source, av.open(folder / "index.m3u8", "w", container_options=options) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    return folder / "index.m3u8"


@pytest.mark.parametrize("name", ["clip.mp4", "index.m3u8"])
def test_a_file_or_finished_playlist_is_paced_and_ends(tmp_path, name):
    clip = Clip(frames=20, index_first=True)
    write_playlist(tmp_path, clip)
    with web_server(directory=tmp_path) as url, taking(f"{url}/{name}") as taker:
        frames = taker.to_end()
    check_unbroken(frames, clip)
    assert len(frames) == taker.reader.sequencer.frames == 20 and taker.reader.message is None
    assert frames[-1].due - frames[0].due > 0.6


def test_a_live_playlist_starts_at_its_edge_and_is_not_replayed_once_over(tmp_path):
    playlist = write_playlist(tmp_path, replace(LOOP, frames=36))
    finished = playlist.read_text()
    playlist.write_text(finished.replace("#EXT-X-ENDLIST", ""))
    with web_server(directory=tmp_path) as url, taking(f"{url}/index.m3u8") as taker:
        taker.more(1)
        playlist.write_text(finished)
        frames = taker.to_end()
    assert [shown_index(LOOP, frame.picture) for frame in frames] == list(range(24, 36))
    assert taker.reader.message is None


def test_a_stalled_playlist_does_not_repeat_its_last_segment(tmp_path):
    playlist = write_playlist(tmp_path, replace(LOOP, frames=24))
    lines = playlist.read_text().splitlines()
    playlist.write_text("\n".join(lines[:-3]))
    timeouts = replace(LENIENT, playlist_seconds=0.4)
    with web_server(directory=tmp_path) as url, taking(f"{url}/index.m3u8", timeouts) as taker:
        taker.until(lambda: taker.reader.state == "reconnecting")
        waited = time.monotonic() + 1
        taker.until(lambda: time.monotonic() > waited)
        playlist.write_text("\n".join(lines[:-1]))
        taker.until(lambda: shown_index(LOOP, taker.frames[-1].picture) > 20)
    shown = [shown_index(LOOP, frame.picture) for frame in taker.frames]
    assert shown == sorted(set(shown)) and shown[0] == 0


def test_a_download_that_breaks_off_ends_with_the_reason(tmp_path):
    data = replace(LOOP, index_first=True).write(tmp_path / "clip.mp4").read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data[: len(data) * 2 // 3])

    with web_server(Handler) as url, taking(f"{url}/clip.mp4") as taker:
        check_unbroken(taker.to_end())
    assert len(taker.frames) < 48 and taker.reader.message


@pytest.mark.parametrize("route", ["redirect", "playlist"])
def test_a_server_cannot_point_at_a_local_file(tmp_path, route):
    local = replace(LOOP, frames=12, container="mpegts").write(tmp_path / "private.ts")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(302 if route == "redirect" else 200)
            if route == "redirect":
                self.send_header("Location", local.as_uri())
            self.end_headers()
            lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", "#EXTINF:1,", local.as_uri()]
            self.wfile.write("\n".join([*lines, "#EXT-X-ENDLIST\n"]).encode())

    with web_server(Handler) as url, taking(f"{url}/index.m3u8") as taker:
        taker.until(lambda: taker.reader.message or taker.frames)
        assert not taker.frames and "cannot connect" in taker.reader.message


def test_pauses_between_attempts_grow_up_to_a_cap(monkeypatch):
    pauses, wait = [], threading.Event.wait

    def note(event, seconds=None):
        if threading.current_thread().name == "videoinfer-camera":
            pauses.append(seconds)
            seconds = 0.001
        return wait(event, seconds)

    monkeypatch.setattr(threading.Event, "wait", note)
    timeouts = replace(LENIENT, first_retry_seconds=1, max_retry_seconds=8)
    with taking(f"rtsp://127.0.0.1:{free_port()}/a", timeouts):
        wait_for(lambda: len(pauses) > 6)
    for pause, longest in zip(pauses, [1, 2, 4, 8, 8, 8], strict=False):
        assert longest / 2 <= pause <= longest
    assert len(set(pauses)) == len(pauses)


def test_threads_and_descriptors_stay_flat(server):
    def usage():
        return threading.active_count(), psutil.Process().num_fds()

    def round_of_sources():
        with contextlib.ExitStack() as stack:
            urls = [server.url(path, way) for path in ("flat", "none") for way in ("rtsp", "rtmp")]
            takers = [stack.enter_context(taking(url)) for url in urls * 4]
            for taker in takers:
                taker.until(lambda taker=taker: taker.frames or taker.reader.message)

    with Camera(server.url("flat")):
        gc.collect()
        before = usage()
        round_of_sources()
        round_of_sources()
        assert all(now <= then for now, then in zip(usage(), before, strict=True))
