"""Cameras on loopback, which play a clip in a loop and can be killed and stalled.

with MediaMtx() as server, Camera(server.url("gate")) as camera:
    ...  # read camera.url; camera.kill(), camera.start(another_clip), camera.stall()
"""

import contextlib
import functools
import http.server
import itertools
import json
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from fractions import Fraction
from pathlib import Path
from urllib.parse import quote

import av
import numpy as np

from tests.conftest import need
from tests.support.clips import Clip
from tests.support.waiting import free_port, wait_for

# In 48 frames the rectangle has been in each of its places once, so its place names the frame.
LOOP = Clip(frames=48, b_frames=0)
USER, PASSWORD = "viewer", "s3cr@t#Pw"


def frame_index(clip, box):
    """Which of the clip's frames has its rectangle there."""
    return round((box[0] + box[2] - sum(clip.boxes(0)["rectangle"][::2])) / 8)


def shown_index(clip, picture):
    """The same for an upright, planar YUV picture in host memory."""
    reds = picture.planes[2][..., 0]
    scale = picture.format.width / reds.shape[1]
    columns = np.flatnonzero((reds > 180).any(axis=0))
    return frame_index(clip, [columns[0] * scale, 0, (columns[-1] + 1) * scale])


def _free_rtp_port():
    """An even one, whose neighbour is free for RTCP."""
    while True:
        port = free_port(socket.SOCK_DGRAM) // 2 * 2
        with contextlib.suppress(OSError):
            return free_port(socket.SOCK_DGRAM, port + 1) and free_port(socket.SOCK_DGRAM, port)


class MediaMtx:
    """A MediaMTX process. Anyone may publish; to read a path named `lock...` takes PASSWORD."""

    def __init__(self, **settings):
        self._more_settings = settings
        need(shutil.which("mediamtx"), "MediaMTX is not installed")
        self.ports = {name: free_port() for name in ("rtsp", "rtmp", "hls")}

    def url(self, path, protocol="rtsp", password=None):
        login = f"{USER}:{quote(password, safe='')}@" if password else ""
        address = f"{login}127.0.0.1:{self.ports[protocol]}/{path}"
        return f"http://{address}/index.m3u8" if protocol == "hls" else f"{protocol}://{address}"

    def _settings(self):
        rtp = _free_rtp_port()
        anyone = [
            {"action": "publish"},
            {"action": "read", "path": "~^.{0,3}$|^[^l]|^l[^o]|^lo[^c]|^loc[^k]"},
        ]
        return {
            "logLevel": "error",
            "readTimeout": "120s",
            **dict.fromkeys(["api", "metrics", "pprof", "playback", "webrtc", "srt"], False),
            **{f"{name}Address": f"127.0.0.1:{port}" for name, port in self.ports.items()},
            "rtspTransports": ["tcp", "udp"],
            "rtpAddress": f"127.0.0.1:{rtp}",
            "rtcpAddress": f"127.0.0.1:{rtp + 1}",
            "hlsVariant": "mpegts",
            "hlsSegmentDuration": "400ms",
            "authInternalUsers": [
                {"user": "any", "permissions": anyone},
                {"user": USER, "pass": PASSWORD, "permissions": [{"action": "read"}]},
            ],
            "paths": {"all_others": {}},
            **self._more_settings,
        }

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        settings = Path(self._folder.name, "mediamtx.yml")
        settings.write_text(json.dumps(self._settings()))
        self._process = subprocess.Popen(["mediamtx", settings], cwd=self._folder.name)
        try:
            wait_for(self._is_listening)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _is_listening(self):
        assert self._process.poll() is None, "MediaMTX did not start"
        for port in self.ports.values():
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)):
                    return False
        return True

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()


@functools.cache
def _encoded(clip):
    """The clip's stream and packets, from a file that stays open."""
    with tempfile.TemporaryDirectory() as folder:
        container = av.open(clip.write(Path(folder, "clip")))
    stream = container.streams.video[0]
    frames = 25 * stream.time_base
    return stream, [
        (bytes(packet), round(packet.pts * frames), round(packet.dts * frames), packet.is_keyframe)
        for packet in container.demux(stream)
        if packet.size
    ]


class _Player:
    """`sent` counts the packets that have gone out."""

    def __init__(self, clip):
        self.clip = clip
        self.sent = 0
        self._killed = threading.Event()
        self._stalled = False

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def stall(self):
        """Send no video until `resume`, but keep the socket open."""
        self._stalled = True

    def resume(self):
        self._stalled = False

    def _reset(self, clip):
        self.clip = clip or self.clip
        self._killed, self._stalled = threading.Event(), False
        _encoded(self.clip)

    def _packets(self, first=0, lump=1):
        """A packet every 40 ms, or so many at a time. None stands for one lost to a stall."""
        killed, (_, packets), started = self._killed, _encoded(self.clip), time.monotonic()
        for count in itertools.count():
            if killed.wait(started + count // lump * lump / 25 - time.monotonic()):
                return
            loops, index = divmod(first + count, len(packets))
            data, pts, dts, is_keyframe = packets[index]
            packet = av.Packet(len(data))
            packet.update(data)
            shift = 25 + loops * len(packets)
            packet.pts, packet.dts, packet.time_base = pts + shift, dts + shift, Fraction(1, 25)
            packet.is_keyframe = is_keyframe
            self.sent += not self._stalled
            yield None if self._stalled else packet

    def _mux(self, output, packets, *, sound=False):
        video = output.add_stream_from_template(_encoded(self.clip)[0])
        # FLV announces PCM only by its first packet.
        codec, rate = ("pcm_s16le", 44100) if sound == "late" else ("mp2", 48000)
        audio = output.add_stream(codec, rate, layout="mono") if sound else None
        for count, packet in enumerate(packets):
            if packet is not None:
                packet.stream = video
                output.mux(packet)
            if audio and (packet is None or sound != "late"):
                silence = av.AudioFrame.from_ndarray(np.zeros((1, rate // 25), "i2"), "s16", "mono")
                silence.sample_rate, silence.pts = rate, (25 + count) * rate // 25
                output.mux(audio.encode(silence))


class Camera(_Player):
    """Publishes to a MediaMTX URL, over RTSP or RTMP. It can be read over any protocol."""

    def __init__(self, url, clip=LOOP):
        super().__init__(clip)
        self.url = url
        self._thread = None

    def start(self, clip=None):
        """From the clip's first frame. Returns once it is on the air."""
        self._reset(clip)
        sent = self.sent
        self._thread = threading.Thread(target=self._publish, name="camera", daemon=True)
        self._thread.start()
        wait_for(lambda: self.sent > sent + 1)
        return self

    def kill(self):
        self._killed.set()
        if self._thread:
            self._thread.join()

    def _publish(self):
        rtsp = self.url.startswith("rtsp")
        options = {"rtsp_transport": "tcp"} if rtsp else {"flush_packets": "1"}
        with av.open(self.url, "w", "rtsp" if rtsp else "flv", container_options=options) as output:
            self._mux(output, self._packets())


class _QuietFiles(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def web_server(handler=_QuietFiles, port=0, **arguments):
    """Gives its URL. By default it serves the files of `directory`."""
    address, handler = ("127.0.0.1", port), functools.partial(handler, **arguments)
    with http.server.ThreadingHTTPServer(address, handler) as server:
        server.handle_error = lambda *_: None  # Clients hang up on purpose.
        thread = threading.Thread(target=server.serve_forever, args=[0.02], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


class _Writer:
    """Hides the socket's `seek`, which would fail."""

    def __init__(self, file):
        self.write = file.write


class HttpCamera(_Player):
    """Serves "mpegts", "flv" or "mpjpeg" (of an MJPEG clip) itself, so it needs no MediaMTX.

    Each client's stream starts at frame `first`. With `sound`, audio goes on during a stall; with
    "late", it is sent only then.
    """

    def __init__(self, clip=LOOP, muxer="mpegts", *, first=0, lump=1, sound=False):
        super().__init__(clip)
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}/video"
        self._muxer, self._first, self._lump, self._sound = muxer, first, lump, sound
        self._running = contextlib.ExitStack()

    def start(self, clip=None):
        self._reset(clip)
        camera = self

        class Handler(_QuietFiles):
            def do_GET(self):
                self.send_response(200)
                if camera._muxer == "mpjpeg":
                    self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=ffmpeg")
                self.end_headers()
                camera._serve(_Writer(self.wfile))

        self._running.enter_context(web_server(Handler, self._port))
        return self

    def _serve(self, client):
        options = {"flush_packets": "1", "max_interleave_delta": "40000"}
        with av.open(client, "w", self._muxer, container_options=options) as output:
            self._mux(output, self._packets(self._first, self._lump), sound=self._sound)

    def kill(self):
        self._killed.set()
        self._running.close()
