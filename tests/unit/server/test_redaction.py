import pytest

from videoinfer.errors import SettingsError
from videoinfer.server.errors import HttpError
from videoinfer.server.redaction import (
    redacted_params,
    require_unredacted,
    unredacted_params,
    unredacted_url,
)

LOGIN = "rtsp://admin:s3%40cret@cam:554/live"
QUERY = "http://cam/video?user=me&password=s3cret&token=abc&size=2"
KEY = "rtmp://cam/live/aB3dE5fG7hJ9kL1mN2"


@pytest.mark.parametrize(
    ("stored", "sent", "meant"),
    [
        (LOGIN, "rtsp://***@cam:554/live", LOGIN),
        (LOGIN, "rtsp://***@CAM:554/sub#udp", "rtsp://admin:s3%40cret@CAM:554/sub#udp"),
        (LOGIN, "rtsp://***:***@cam:554/sub", "rtsp://admin:s3%40cret@cam:554/sub"),
        (LOGIN, "rtsp://***:n@w@cam:554/live", "rtsp://admin:n@w@cam:554/live"),
        (LOGIN, "rtsp://***:new@other/live", "rtsp://admin:new@other/live"),
        (LOGIN, "rtsp://bob:***@cam:554/live", "rtsp://bob:s3%40cret@cam:554/live"),
        (LOGIN, "rtsp://other/live", "rtsp://other/live"),
        (QUERY, "http://cam/v?token=***&password=***", "http://cam/v?token=abc&password=s3cret"),
        (QUERY, "http://cam/v?password=new&token=***", "http://cam/v?password=new&token=abc"),
        (KEY, "rtmp://cam/other/***", KEY.replace("live", "other")),
    ],
)
def test_stars_keep_what_they_hide(stored, sent, meant):
    assert unredacted_url(sent, stored) == meant


@pytest.mark.parametrize(
    ("stored", "sent"),
    [
        (LOGIN, "rtsp://***@other:554/live"),
        (LOGIN, "rtsp://bob:***@cam:8554/live"),
        (LOGIN, "http://***@cam:554/live"),
        ("rtsps://me:s3cret@cam/a", "rtsps://***@cam/a#unverified"),
        ("https://s3cret@cam/a", "https://***:x@other/a"),
        (QUERY, "http://other/video?password=***"),
        (KEY, "rtmp://other/live/***"),
    ],
)
def test_a_secret_goes_to_no_other_server(stored, sent):
    with pytest.raises(HttpError) as refusal:
        unredacted_url(sent, stored)
    assert refusal.value.status == 409 and "s3" not in str(refusal.value)


@pytest.mark.parametrize(
    ("stored", "sent"),
    [
        ("rtsp://cam/live", "rtsp://***@cam/live"),
        ("/videos/a.mp4", "rtsp://***@cam/live"),
        (LOGIN, "rtsp://***new@cam:554/live"),
        (LOGIN, "rtsp://admin:***new@cam:554/live"),
        (LOGIN, "rtsp://cam:554/***"),
        (LOGIN, "rtsp://***/live"),
        (QUERY, "http://cam/video?size=***"),
        (QUERY, "http://cam/video?password=***new"),
        (QUERY, "http://cam/video?password=****"),
        (KEY, "rtmp://cam/live/***.m3u8"),
        (KEY, "rtmp://***/live"),
    ],
)
def test_stars_are_never_stored_and_move_no_secret_into_view(stored, sent):
    with pytest.raises(SettingsError, match="nothing is hidden"):
        unredacted_url(sent, stored)


def test_params():
    plain = [
        "north",
        "Gate 3, Süd",
        "cam-12",
        "A14",
        "person,car",
        "a/best.onnx",
        "1280x720",
        "東門",
    ]
    plain += ["08:00-17:30", "-0.25", "", 1280, 1 / 3, True]
    odd = ["hunter2", "s3cret", "pa$$word", "https://ntfy.sh/plain", "me:word", "xoxb-AbCdEfGh"]
    odd += ["550e8400-e29b-41d4", "a" * 32, 5551234567]
    public = dict.fromkeys(["mapping", "keypoints"], "on") | {
        str(i): v for i, v in enumerate(plain)
    }
    secret = dict.fromkeys(["pin", "Password", "apiKey", "api_token", "webhook"], "word")
    secret |= {f"odd{i}": value for i, value in enumerate(odd)} | {"x": "s3cret"}
    stored = public | secret
    shown = redacted_params(stored)
    assert shown == public | dict.fromkeys(secret, "***")
    assert unredacted_params(shown | {"every": 2}, stored) == stored | {"every": 2}
    for sent in ({"new": "***"}, {"x": "***more"}):
        with pytest.raises(SettingsError):
            unredacted_params(sent, stored)


def test_what_is_shown_cannot_be_added_as_a_new_source():
    require_unredacted("rtsp://me:a***b@cam/live", {"x": "a***"})
    for url, params in ("rtsp://***@cam/live", {}), ("rtsp://cam/live", {"x": "***"}):
        with pytest.raises(SettingsError):
            require_unredacted(url, params)
