"""Camera URLs as people type them, and passwords that must not show."""

import pytest

from videoinfer import SourceError
from videoinfer.util.urls import check_url, hide_logins, is_url, redact, url_name


def test_only_a_scheme_with_slashes_makes_a_url():
    assert is_url("RTSP://cam/1") and is_url(" ftp://cam")
    for text in ["cam1-12:30:00.mp4", "C://videos", "clips/rtsp://a", "rtsp:cam", ""]:
        assert not is_url(text)


@pytest.mark.parametrize(
    ("typed", "checked"),
    [
        (" RTSP://Cam:554/Live\n", "rtsp://Cam:554/Live"),
        ("rtsp://admin:p@ss@cam/1", "rtsp://admin:p%40ss@cam/1"),
        ("rtsp://admin:p%40ss@cam/1", "rtsp://admin:p%40ss@cam/1"),
        ("rtsp://admin:a/b?c#d%@cam/1", "rtsp://admin:a%2Fb%3Fc%23d%25@cam/1"),
        ("rtsp://admin:123#@cam/1#UDP", "rtsp://admin:123%23@cam/1#udp"),
        ("rtsp://admin:p@ss#1@cam/1", "rtsp://admin:p%40ss%231@cam/1"),
        (
            "rtsps://me@x.org:a b:é@[::1]:322/a b",
            "rtsps://me%40x.org:a%20b%3A%C3%A9@[::1]:322/a%20b",
        ),
        ("rtsp://admin:@cam", "rtsp://admin:@cam"),
        ("http://cam/a@2x.ts", "http://cam/a@2x.ts"),
        (
            "http://10.0.0.1:80/v?user=a@x.org&pwd=b#c",
            "http://10.0.0.1:80/v?user=a@x.org&pwd=b%23c",
        ),
    ],
)
def test_check_quotes_what_is_unambiguous(typed, checked):
    assert check_url(typed) == checked
    assert check_url(checked) == checked


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("ftp://admin:hunter2@cam/1", "not ftp://"),
        ("file:///hunter2", "not file://"),
        ("rtsp://admin:hunter2", "needs a host"),
        ("rtsp://admin:hunter2@/1", "needs a host"),
        ("rtsp://admin:hunter2@cam:70000/1", "65535"),
        ("rtsp://admin:12/hunter2@cam/1", "%2F"),
        ("rtsp://admin:p@ss/hunter2@cam/1", "%40"),
        ("rtsp://admin:hunter2%41%@cam/1", "half quoted"),
        ("rtsp://admin:hunter2@cam/1\r\nHeader: x", "control characters"),
        pytest.param("rtsp://admin:hunter2@cam/" + "a" * 4000, "at most 4000", id="long"),
    ],
)
def test_check_names_the_cause_and_not_the_password(typed, cause):
    with pytest.raises(SourceError, match=cause) as caught:
        check_url(typed)
    assert "hunter2" not in str(caught.value) and caught.value.__context__ is None
    assert "hunter2" not in redact(typed) or typed.startswith("file")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("no 'rtsp://a:b@cam/1', nor srt://c:d@e", "no 'rtsp://***@cam/1', nor srt://***@e"),
        ("rtsp://a:b@c/d#e f@cam/1", "rtsp://***@c/d#e f@cam/1"),
        ("rtsp://a:my pass@cam/1 failed", "rtsp://***@cam/1 failed"),
        ("https://token@cam/1", "https://***@cam/1"),
        ("http://c/v?n=1&Password=a@b&api_key=c&sig=d", "http://c/v?n=1&Password=***&api_key=***&sig=***"),
        ("http://a:b@c:80/v?pwd=d@e", "http://***@c:80/v?pwd=***"),
        ("'http://c/v?token=a'", "'http://c/v?token=***'"),
        ("rtsp://c/user=a&password=b&channel=1", "rtsp://c/user=a&password=***&channel=1"),
        ("rtsp://c/user=a_password=b_c_channel=1", "rtsp://c/user=a_password=***_channel=1"),
        ("http://relay:1984/s?src=rtsp://a:b@c/1", "http://relay:1984/s?src=rtsp://***@c/1"),
        ("http://r/s?src=rtsp%3A%2F%2Fa%3Ab%40c", "http://r/s?src=rtsp%3A%2F%2F***%40c"),
        ("rtmp://c/live2/x7k2-9f3m-4hq8-zp1d-6wtb: gone", "rtmp://c/live2/***: gone"),
        ("rtsps://c:7441/aB3dEfGh7JkLmN0p?enableSrtp", "rtsps://c:7441/***?enableSrtp"),
        ("rtsp://c/h264Preview_01_main/FrontDoorCameraMainStream", None),
        ("http://cam:80 is down: mail a@x.org, key=1", None),
        ("rtsp://[::1]:554/a@b: gone", None),
    ],
)  # fmt: skip
def test_redact(text, shown):
    assert redact(text) == (shown or text) == redact(redact(text))


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://admin:p%40ss@10.0.0.1:554/live/main#udp", "10.0.0.1-554-live-main"),
        ("rtsp://cam/monitor?channel=2&subtype=0", "cam-monitor-channel-2-subtype-0"),
        ("rtsp://cam/user=admin_password=a_b_channel=1", "cam-channel-1"),
        ("http://cam/v?user=admin&pwd=x&n=3", "cam-v-n-3"),
        ("http://relay/s?src=rtsp://admin:x@cam/1", "relay-s-src-rtsp-cam-1"),
        ("http://cam/..%2F..%2F%00entr%C3%A9e/", "cam-entrée"),
    ],
)
def test_name(url, name):
    assert url_name(url) == name


def test_a_stream_key_is_not_in_the_name():
    first, second = (url_name(f"rtmp://cam/live/x7k2-9f3m-4hq8-zp1{n}") for n in "ab")
    assert first != second and first.startswith("cam-live-") and "x7k2" not in first


def test_long_names_are_cut_and_stay_distinct():
    first, second = (url_name(f"http://cam/{'é' * 200}?channel={n}") for n in (1, 2))
    assert first != second and len(first.encode()) <= 80


def test_a_models_revision_is_no_login():
    message = "hf:org/repo@v1: no revision 'hf:org/repo@v1'"
    assert hide_logins(message) == message
    assert hide_logins("rtsp//hf:s3/cret@cam admin:s3cret@cam") == "rtsp//***@cam ***@cam"
