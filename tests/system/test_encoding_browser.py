"""Encoded files, in Chromium."""

import numpy as np
import pytest

from tests.support.encoded import COLOURS, number_in, setup, write
from tests.system.test_server_page import browser  # noqa: F401
from videoinfer.media.encode.file_writer import FileWriter
from videoinfer.media.encode.live_writers import SegmentWriter

TIMES = [number / 25 + (number > 30) * 0.5 for number in range(60)]
SOUGHT = [45, 3, 30, 59, 17, 0]
# Looks at the picture at each time, and then plays on to the end.
WATCH = """async ([content, times]) => {
  const video = document.querySelector("video");
  const event = (name) => new Promise((resolve, reject) => {
    video.addEventListener(name, resolve, { once: true });
    video.onerror = () => reject(video.error.message);
  });
  // Polled, since requestVideoFrameCallback does not always fire after a seek while paused.
  const presented = async (time) => {
    for (const end = Date.now() + 60000; Date.now() < end; ) {
      try {
        const frame = new VideoFrame(video);
        if (Math.abs(frame.timestamp / 1e6 - time) < 0.002) return frame;
        frame.close();
      } catch (error) {
        // The element has no frame yet.
        if (error.name != "InvalidStateError") throw error;
      }
      await new Promise((resolve) => setTimeout(resolve, 10));
    }
    throw `no frame of ${time} s was shown`;
  };
  const canvas = new OffscreenCanvas(256, 64).getContext("2d");
  const rows = (frame) => {
    canvas.drawImage(frame, 0, 0);
    frame.close();
    return [16, 48].map((y) => [...canvas.getImageData(0, y, 256, 1).data]);
  };
  video.src = URL.createObjectURL(new Blob([new Uint8Array(content)], { type: "video/mp4" }));
  await event("loadeddata");
  const shown = [];
  for (const time of times) {
    video.currentTime = time + 0.02;
    await event("seeked");
    shown.push(rows(await presented(time)));
  }
  video.playbackRate = 8;
  await Promise.all([video.play(), event("ended")]);
  return [video.duration, video.getVideoPlaybackQuality().totalVideoFrames, shown];
}"""


def plain(path, codec):
    video = FileWriter(path, setup(codec=codec, keyframe_seconds=1))
    write(video, TIMES)
    video.finish(lambda: False)


def resumed(path, codec):
    video = FileWriter(path, setup(codec=codec, preset="ultrafast", b_frames=0))
    write(video, TIMES[:13])
    size = video.checkpoint()
    video.close()
    video = FileWriter(path, setup(codec=codec, preset="medium"), size)
    write(video, TIMES[13:], 13)
    video.finish(lambda: False)


def recorded(path, codec):
    recording = SegmentWriter(path, setup(codec=codec, keyframe_seconds=1))
    write(recording, [seconds + 500 for seconds in TIMES])
    recording.close()


@pytest.mark.parametrize("make", [plain, resumed, recorded])
@pytest.mark.parametrize("codec", ["h264", "av1"])
def test_seeking_and_playing(browser, tmp_path, codec, make):  # noqa: F811
    make(tmp_path / "a.mp4", codec)
    content = list((tmp_path / "a.mp4").read_bytes())
    with browser.new_page() as page:
        page.set_content("<video muted></video>")
        duration, decoded, shown = page.evaluate(WATCH, [content, [TIMES[n] for n in SOUGHT]])
    assert duration == pytest.approx(TIMES[-1] + 0.04, abs=0.002)
    assert decoded >= len(TIMES)
    shown = np.reshape(shown, (len(SOUGHT), 2, -1, 4))
    assert [number_in(rows[1, :, 1]) for rows in shown] == SOUGHT
    # Without a GPU, Chromium's own conversion makes strong blues and yellows a little paler.
    assert (np.abs(shown[:, 0, 32::64, :3] - COLOURS) <= (5, 5, 12)).all()
