import pytest

from videoinfer.errors import SettingsError
from videoinfer.server.errors import HttpError
from videoinfer.server.masking import masked_params, require_unmasked, unmasked_params, unmasked_url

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
def test_a_mask_keeps_what_it_hides(stored, sent, meant):
    assert unmasked_url(sent, stored, to_any_host=False) == meant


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
def test_a_secret_goes_to_another_server_only_if_asked(stored, sent):
    with pytest.raises(HttpError) as refusal:
        unmasked_url(sent, stored, to_any_host=False)
    assert refusal.value.status == 409 and "s3" not in str(refusal.value)
    assert "*" not in unmasked_url(sent, stored, to_any_host=True)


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
def test_a_mask_is_never_stored_and_moves_no_secret_into_view(stored, sent):
    with pytest.raises(SettingsError, match="nothing is hidden"):
        unmasked_url(sent, stored, to_any_host=True)


def test_params():
    stored = {"every": "5", "score": 0.4, "on": True, "pin": 12, "x": "s3cret", "n": 1234}
    shown = masked_params(stored)
    assert shown == stored | dict.fromkeys(["pin", "x", "n"], "***")
    assert unmasked_params(shown | {"every": 2}, stored) == stored | {"every": 2}
    for sent in ({"new": "***"}, {"x": "***more"}):
        with pytest.raises(SettingsError):
            unmasked_params(sent, stored)


def test_what_is_shown_cannot_be_added_as_a_new_source():
    require_unmasked("rtsp://me:a***b@cam/live", {"x": "a***"})
    for url, params in ("rtsp://***@cam/live", {}), ("rtsp://cam/live", {"x": "***"}):
        with pytest.raises(SettingsError):
            require_unmasked(url, params)
