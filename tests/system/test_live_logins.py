"""Cameras whose password is refused, against mocks and MediaMTX on loopback."""

import contextlib
import socketserver
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.support.cameras import PASSWORD, Camera, MediaMtx
from tests.support.live_reading import LENIENT, taking
from tests.support.waiting import wait_for
from videoinfer.media.decode.live.login import MAX_REFUSALS, LoginLimiter
from videoinfer.media.decode.live.packets import LiveTimeouts

MD5 = 'Digest realm="gate", nonce="1", algorithm="MD5"'
SHA256 = MD5.replace("MD5", "SHA-256")
# Long enough for a dozen attempts after any other failure.
QUICK = replace(LENIENT, first_retry_seconds=0.02, max_retry_seconds=0.02)
WATCH_SECONDS = 0.3


@contextlib.contextmanager
def recorder(*challenges, status="401 Unauthorized"):
    """Refuses everyone, over RTSP or HTTP. `logins` has each request that had a password."""
    seen = SimpleNamespace(logins=[], requests=[])

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while lines := list(iter(lambda: self.rfile.readline().decode().strip(), "")):
                seen.requests.append(lines[0])
                if "pwd=" in lines[0] or any(line.startswith("Authorization") for line in lines):
                    seen.logins.append(lines[0])
                reply = [f"{lines[0].split()[-1]} {status}", "Content-Length: 0"]
                reply += [line for line in lines if line.startswith("CSeq")]
                reply += [f"WWW-Authenticate: {challenge}" for challenge in challenges]
                self.wfile.write("\r\n".join([*reply, "", ""]).encode())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, server.handle_error = True, lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        seen.address = f"127.0.0.1:{server.server_address[1]}"
        try:
            yield seen
        finally:
            server.shutdown()


def messages(urls, timeouts=QUICK):
    """After every camera has failed, and some time more. Leaving shows that a stop ends a pause."""
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(taking(url, timeouts)).reader for url in urls]
        wait_for(lambda: all(reader.message for reader in readers))
        time.sleep(WATCH_SECONDS)
        return [reader.message for reader in readers]


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
@pytest.mark.parametrize("address", ["me:wrong@{}/live", "{}/live?user=me&pwd=wrong"])
def test_a_refused_password_is_sent_once(scheme, address, caplog):
    with recorder(MD5) as seen:
        [message] = messages([f"{scheme}://{address.format(seen.address)}"])
    # FFmpeg answers the challenge by repeating its request, with whatever is in the query.
    assert len(seen.logins) == (2 if "pwd" in address else 1)
    assert "401" in message and "5 minutes apart" in message and "SHA" not in message
    assert message in caplog.text and "wrong" not in caplog.text


@pytest.mark.parametrize(("login", "pauses"), [("me:wrong@", True), ("", False)])
def test_forbidden_is_a_refusal_where_there_is_a_password(login, pauses):
    with recorder(status="403 Forbidden") as seen:
        [message] = messages([f"http://{login}{seen.address}/live"])
    assert ("minutes apart" in message) == pauses


def test_a_refused_password_is_tried_again_after_the_pause():
    timeouts = replace(LENIENT, refused_seconds=0.05)
    with recorder(MD5) as seen, taking(f"rtsp://me:wrong@{seen.address}/live", timeouts):
        assert wait_for(lambda: len(seen.logins) > MAX_REFUSALS)


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
@pytest.mark.parametrize("challenges", [[SHA256], [MD5, SHA256], [SHA256, MD5]])
def test_sha256_is_named(scheme, challenges):
    with recorder(*challenges) as seen, taking(f"{scheme}://me:secret@{seen.address}/a") as taker:
        assert "offers SHA-256 digest" in wait_for(lambda: taker.reader.message)
    assert len(seen.logins) <= 1 and "secret" not in str(seen.requests)


def test_the_cameras_of_a_recorder_share_their_refusals():
    with recorder(MD5) as seen:
        found = messages([f"rtsp://me:wrong@{seen.address}/{channel}" for channel in range(12)])
    assert len(seen.logins) == MAX_REFUSALS
    assert sum("for other cameras" in message for message in found) == 12 - MAX_REFUSALS


def test_a_login_that_is_connected_holds_no_camera_back():
    login, stopped = LoginLimiter(LiveTimeouts()), threading.Event()
    assert login.begin_attempt(stopped)
    login.end_attempt(connected=True, refused=False)
    for _ in range(2 * MAX_REFUSALS):
        assert login.begin_attempt(stopped)
        login.end_attempt(connected=False, refused=True)
    login.disconnect()
    assert not login.begin_attempt(stopped)


def test_a_channel_that_hangs_gives_up_its_turn():
    login, stopped = LoginLimiter(LiveTimeouts(read_seconds=0.05)), threading.Event()
    assert login.begin_attempt(stopped) and login.begin_attempt(stopped)


def test_a_wrong_password_does_not_hold_back_the_right_one():
    with (
        MediaMtx(rtspAuthMethods=["digest"]) as server,
        Camera(server.url("locked")),
        taking(server.url("locked", password="wrong")) as refused,
    ):
        assert "minutes apart" in wait_for(lambda: refused.reader.message)
        url = server.url("locked", password=PASSWORD)
        with taking(url) as first, taking(url) as second:
            assert first.more(1) and second.more(1)
