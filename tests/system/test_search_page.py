"""The page of `videoinfer search`, and its clips, in Chromium."""

import pytest

from tests.support.clips import Clip
from tests.support.jobs import command
from tests.system.test_server_page import browser  # noqa: F401
from tests.unit.tools.test_search import index  # noqa: F401

QUERY = "<i> red </i>"
PLAY = """async (video) => {
  video.muted = true;
  video.playbackRate = 8;
  await new Promise((resolve, reject) => {
    video.onended = resolve;
    video.currentTime = 0;
    video.play().catch(reject);
  });
  return [video.videoWidth, video.videoHeight, video.duration];
}"""


def test_the_page_fits_a_phone_and_its_clips_play(browser, index, tmp_path):  # noqa: F811
    Clip(frames=25, rotation=90).write(tmp_path / "videos/#1 <b>copied?.mp4")
    Clip(frames=25, codec="libx265").write(tmp_path / f"videos/{'encoded' * 20}.mp4")
    out = index(tmp_path / "videos", tmp_path / "out")
    result = command("search", out, QUERY, "--clips", tmp_path / "my clips #2")
    assert result.exit_code == 0, result.output

    with browser.new_page(viewport={"width": 360, "height": 640}) as page:
        complaints = []
        page.on("console", lambda message: complaints.append(message.text))
        page.goto((out / "search.html").as_uri())
        assert page.inner_text("h1") == QUERY and "#1 <b>copied?.mp4" in page.inner_text("#hits")
        assert page.evaluate("[...document.images].map(own => own.naturalWidth > 0)") == [True] * 2
        assert page.evaluate("document.documentElement.scrollWidth") == 360 and not complaints
        copied, encoded = page.eval_on_selector_all("a", "links => links.map(own => own.href)")
        for link in copied, encoded:
            page.goto(link)
            assert page.eval_on_selector("video", PLAY) == pytest.approx([320, 240, 1], abs=0.1)
