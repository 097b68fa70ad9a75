"""Talks to an RTSP or RTMP server, from a small process of its own.

Note [Publishing from another process]: PyAV 18 holds the GIL while it connects an output and while
it closes one, and no version can interrupt a write. In this process, a server that says nothing
would stop every thread until its timeout. A child can be waited for, and killed.
"""

from __future__ import annotations

import errno
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

import av

from .muxing import Coded, Muxer


class Destination(NamedTuple):
    """What `Muxer` needs, and the seconds allowed for connecting and for each packet."""

    url: str
    container: str
    options: dict[str, str]
    codec: str
    open_seconds: float
    send_seconds: float


class MuxerProcess:
    """The parent's end. The child outlives a failed connection, but not a timeout."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._lock = threading.Lock()
        self._killed = False

    def send(self, coded: Coded) -> str | None:
        """Connects if need be, and waits until the packet is out. Gives the reason if it is not."""
        try:
            pipe = self._pipe()
        except OSError as error:
            return f"no process can be started: {error.strerror or error}"
        try:
            pipe.send(coded)
            fault: str | None = pipe.recv()
        except (OSError, EOFError):
            status = self.close()
            if status == -signal.SIGALRM:
                return "the server does not respond"
            return f"its process ended with status {status}"
        return fault

    def kill(self) -> None:
        """For any thread. Ends a `send` or `close` at once, and fails all later ones."""
        with self._lock:
            self._killed = True
            if self._child:
                self._child[0].kill()

    def close(self) -> int | None:
        """Lets the child take its leave of the server, and gives its exit status."""
        if not self._child:
            return None
        process, pipe = self._child
        pipe.close()
        status = process.wait()
        with self._lock:
            self._child = None
        return status

    def _pipe(self) -> Connection:
        with self._lock:
            if self._killed:
                raise OSError("it has been closed")
            if not self._child:
                ours, theirs = Pipe()
                with theirs:
                    # Through the pipe, for anyone can read a password in a command line.
                    ours.send(tuple(self._destination))
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__],
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                        # Ctrl-C is for the parent to act on.
                        start_new_session=True,
                    )
                self._child = process, ours
            return self._child[1]


def _serve(pipe: Connection) -> None:
    """Answers each packet. An alarm ends the process wherever FFmpeg is, even with no parent."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    to = Destination(*pipe.recv())
    muxer, origin = None, 0
    with suppress(EOFError, ConnectionError):
        while True:
            signal.setitimer(signal.ITIMER_REAL, 0)
            coded, fault = pipe.recv(), None
            connecting = muxer is None
            signal.setitimer(signal.ITIMER_REAL, to.open_seconds if connecting else to.send_seconds)
            try:
                if muxer is None:
                    muxer, origin = Muxer(to.url, to.container, to.options, to.codec), coded.dts
                muxer.add(coded._replace(pts=coded.pts - origin, dts=coded.dts - origin))
            except av.FFmpegError as error:
                # The rest of its message quotes the URL.
                fault = str(error.strerror)
                if (
                    connecting
                    and error.errno == errno.EIO
                    and to.url.startswith(("rtsps", "rtmps"))
                ):
                    fault = "TLS failed: is its certificate trusted? See docs/live.md"
                _hang_up(muxer)
                muxer = None
            pipe.send(fault)
    signal.setitimer(signal.ITIMER_REAL, to.send_seconds)
    _hang_up(muxer)


def _hang_up(muxer: Muxer | None) -> None:
    if muxer:
        with suppress(av.FFmpegError):
            muxer.close()


if __name__ == "__main__":
    _serve(Connection(0))
