"""Clips of cameras, which stall, change, fill the disk and are killed."""

import json
import shutil
import threading
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise
from types import SimpleNamespace

import av
import numpy as np
import pytest

import videoinfer as vi
from tests.conftest import need
from tests.support.cameras import LOOP, Camera, HttpCamera, MediaMtx
from tests.support.event_clips import frames_of, place
from tests.support.jobs import start_command
from tests.support.waiting import wait_for
from videoinfer.errors import OutputError
from videoinfer.media.decode.live.reader import LiveReader
from videoinfer.media.encode.clip_writer import ClipWriter
from videoinfer.sinks import clips
from videoinfer.sinks.disk_space import DiskSpace
from videoinfer.util.open_files import is_being_written

pytestmark = pytest.mark.usefixtures("patient")
REORDERED, LARGE = replace(LOOP, b_frames=2), replace(LOOP, size=(640, 480))
# Seeks to each time in turn, and gives the rectangle's left edge there. Then it plays to the end.
PLAY = """async ([bytes, times]) => {
  const video = Object.assign(document.createElement("video"), { muted: true });
  const next = (name) => new Promise((resolve, reject) => {
    video.addEventListener(name, resolve, { once: true });
    video.onerror = () => reject(new Error(video.error.message));
  });
  video.src = URL.createObjectURL(new Blob([new Uint8Array(bytes)], { type: "video/mp4" }));
  const shows = (time) => {
    try {
      const frame = new VideoFrame(video), seconds = frame.timestamp / 1e6;
      frame.close();
      return Math.abs(time - seconds) < 0.03;
    } catch {
      return false;
    }
  };
  await next("loadeddata");
  const canvas = new OffscreenCanvas(320, 240).getContext("2d"), edges = [];
  for (const time of times) {
    video.currentTime = time;
    await next("seeked");
    // The picture may follow the event. If it never does, the edge will show that.
    for (let tries = 0; tries < 200 && !shows(time); tries++) {
      await new Promise((resolve) => setTimeout(resolve, 25));
    }
    canvas.drawImage(video, 0, 0, 320, 240);
    const row = canvas.getImageData(0, 66, 320, 1).data;
    edges.push([...Array(320).keys()].find((x) => row[4 * x] > 180 && row[4 * x + 1] < 90));
  }
  Object.assign(video, { currentTime: 0, playbackRate: 16 });
  await Promise.all([next("ended"), video.play()]);
  return { edges, duration: video.duration };
}"""


def left_edge(rgb):
    """The rectangle's, at a width of 320."""
    row = rgb[rgb.shape[0] * 66 // 240]
    return np.argmax((row[:, 0] > 180) & (row[:, 1] < 90)) * 320 / len(row)


@pytest.fixture(scope="module")
def check_in_chromium():
    need(find_spec("playwright") and shutil.which("chromium"), "needs Playwright and Chromium")
    from playwright.sync_api import sync_playwright

    def check(path):
        frames = frames_of(path)
        chosen = [frames[at] for at in (-1, 1, len(frames) // 2, -3, 0)]
        times = [seconds + 0.02 for seconds, _ in chosen]
        shown = page.evaluate(PLAY, [list(path.read_bytes()), times])
        edges = [left_edge(rgb) for _, rgb in chosen]
        np.testing.assert_allclose(shown["edges"], edges, atol=1)
        assert shown["duration"] == pytest.approx(frames[-1][0] + 0.04, abs=0.05)

    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page()
        yield check
        browser.close()


@contextmanager
def watching(source, model, out, pace=None, **options):
    """A pipeline in which `mark()` causes an event, and gives it once it has come out."""
    wanted, small = [], vi.model(model, size=160)

    def rule(frame):
        if wanted:
            frame.emit(wanted.pop())

    def graph(video=None, has_clips=True):
        def function(stream):
            stream.infer(small).rule(rule)
            if has_clips:
                stream.clips(**{"before_seconds": 0.5, "after_seconds": 0.5, **options})
            if video:
                stream.video(**video)

        return vi.Graph(function)

    def until(condition):
        return next(result for result in results if condition(result))

    def wait(seconds):
        start = next(results).time
        return until(lambda result: result.time >= start + seconds)

    def mark():
        wanted.append("mark")
        result = until(lambda result: result.events)
        return SimpleNamespace(**{"clip": None, **result.events[0]}, result=result)

    with vi.Pipeline(graph(), device="cpu", out=out) as pipeline:
        pipeline.add_source(source, name="gate", **{"pace": pace} if pace else {})
        results = iter(pipeline)
        yield SimpleNamespace(**locals())


def check_unbroken(frames):
    places, times = [place(rgb) for _, rgb in frames], [seconds for seconds, _ in frames]
    assert all((later - own) % 48 == 1 for own, later in pairwise(places)), places
    np.testing.assert_allclose(times, np.arange(len(times)) / 25, atol=0.003)


SCRIPT = """
function graph(stream)
  stream:infer(vi.model { file = %s, size = 160 }):rule(function(frame)
    if frame.time > 1.5 and not done then
      done = true
      frame:emit("mark")
    end
  end)
  stream:clips { before_seconds = 1, after_seconds = 30 }
end
"""


def test_a_clip_outlasts_a_kill_just_after_its_event(shapes_model, tmp_path, check_in_chromium):
    script, out = tmp_path / "graph.lua", tmp_path / "out"
    script.write_text(SCRIPT % json.dumps(str(shapes_model)))

    def marked():
        lines = [
            line for path in out.glob("*.jsonl") for line in path.read_bytes().splitlines(True)
        ]
        return next((json.loads(x) for x in lines if b"mark" in x and x.endswith(b"\n")), None)

    with MediaMtx() as server, Camera(server.url("gate"), REORDERED) as camera:
        job = start_command("run", camera.url, "--graph", script, "--out", out, "--device", "cpu")
        try:
            record = wait_for(marked, pause=0.002)
        finally:
            job.kill()
            job.join()
    [event], [box] = record["events"], [o["box"] for o in record["objects"] if o["label"][0] == "r"]
    frames, at = frames_of(out / event["clip"]), round(event["clip_seconds"] * 25)
    assert at >= 25
    check_unbroken(frames[: at + 1])
    assert abs(left_edge(frames[at][1]) - box[0]) < 3
    check_in_chromium(out / event["clip"])


def test_a_clip_goes_on_when_the_camera_returns_larger(shapes_model, tmp_path, check_in_chromium):
    with (
        HttpCamera(REORDERED, "flv") as camera,
        watching(camera.url, shapes_model, tmp_path, after_seconds=60) as run,
    ):
        run.wait(0.6)
        event = run.mark()
        last = run.wait(0.2)
        camera.kill()
        path, seconds = tmp_path / event.clip, event.clip_seconds + last.time - event.result.time
        # What had come is written, although no further frame follows it.
        wait_for(lambda: frames_of(path)[-1][0] >= seconds - 0.01)
        camera.start(LARGE)
        run.until(lambda result: result.width == 640)
        run.wait(0.6)
        later = run.mark()
        assert later.clip == event.clip and is_being_written(path)
    assert not is_being_written(path)
    frames = frames_of(path)
    assert [frames[at][1].shape[1] for at in (0, -1)] == [320, 640]
    [shown] = [rgb for seconds, rgb in frames if abs(seconds - later.clip_seconds) < 0.01]
    LARGE.check_objects(later.result.objects, place(shown, LARGE))
    check_in_chromium(path)


def test_packets_that_are_dropped_are_in_the_clip_of_a_loop(shapes_model, tmp_path, monkeypatch):
    advance = LiveReader._advance

    def dropping(reader, queued, now):
        if queued.packet is None or not 29 <= queued.index < 40:
            return advance(reader, queued, now)
        reader.sequencer.drop(reader._packets.pop())
        return True

    monkeypatch.setattr(LiveReader, "_advance", dropping)
    path = REORDERED.write(tmp_path / "a.mp4")
    with watching(path, shapes_model, tmp_path, pace="loop", before_seconds=5) as run:
        run.until(lambda result: result.frame >= 50)
        event = run.mark()
        wait_for(
            lambda: (
                run.wait(0) and frames_of(tmp_path / event.clip)[-1][0] > event.clip_seconds + 0.49
            )
        )
        assert run.pipeline.summary()["sources"]["gate"]["dropped"] >= 11
    check_unbroken(frames_of(tmp_path / event.clip))
    assert event.clip_seconds == pytest.approx(event.result.time, abs=0.001)


def test_an_mjpeg_camera_gives_h264(shapes_model, tmp_path):
    jpegs = replace(LOOP, codec="mjpeg", pixel_format="yuvj420p", container="avi", full_range=True)
    with (
        HttpCamera(jpegs, "mpjpeg") as camera,
        watching(camera.url, shapes_model, tmp_path) as run,
    ):
        wait_for(lambda: run.wait(0.6) and run.mark().clip)
        event = run.mark()
    with av.open(tmp_path / event.clip) as clip:
        assert clip.streams.video[0].codec_context.name == "h264"
    assert event.clip_seconds >= 0.5 and len(frames_of(tmp_path / event.clip)) > 2


def test_reloads_add_remove_and_cover_clips(shapes_model, tmp_path):
    def blurred(event):
        """In how many pixels of each frame the rectangle's edge has been mixed with the grey."""
        greens = [rgb[..., 1] for _, rgb in frames_of(tmp_path / event.clip)]
        return [((green > 55) & (green < 115)).sum() for green in greens]

    def reloaded(**changes):
        revision = run.wait(0).revision
        run.pipeline.reconfigure(run.graph(**changes))
        run.until(lambda result: result.revision > revision)

    def with_clip():
        return wait_for(lambda: (event := run.mark()).clip and event, pause=0)

    path = LOOP.write(tmp_path / "a.mp4")
    with watching(path, shapes_model, tmp_path, pace="loop", before_seconds=30) as run:
        clear = with_clip()
        reloaded(video={"pixelate": "rectangle"})
        covered = with_clip()
        reloaded(has_clips=False)
        assert not run.mark().clip and not is_being_written(tmp_path / covered.clip)
        reloaded()
        again = with_clip()
    assert len({clear.clip, covered.clip, again.clip}) == 3
    assert max(blurred(clear) + blurred(again)) < 400 < min(blurred(covered))


def test_a_camera_goes_on_whatever_befalls_the_disk(shapes_model, tmp_path, monkeypatch, caplog):
    def full(writer, *_):
        raise OutputError("No space left on device")

    monkeypatch.setattr(clips, "_FLUSH_SECONDS", 0.05)
    path, out = LOOP.write(tmp_path / "a.mp4"), tmp_path / "out"
    with watching(path, shapes_model, out, pace="loop", after_seconds=30) as run:
        deleted = run.mark()
        shutil.rmtree(out)
        second = run.mark()
        assert second.clip != deleted.clip and frames_of(out / second.clip)
        with monkeypatch.context() as patch:
            patch.setattr(DiskSpace, "has_room", lambda *_: False)
            assert not run.mark().clip
            wait_for(lambda: not is_being_written(out / second.clip))
        with monkeypatch.context() as patch:
            patch.setattr(ClipWriter, "append", full)
            assert not run.mark().clip and not run.mark().clip
        last = run.mark()
        counts = run.pipeline.summary()["sources"]["gate"]["sinks"]["clips"]
    assert counts == {"clips": 3, "events": 3, "missed": 3}
    assert {*out.rglob("*.mp4")} == {out / second.clip, out / last.clip}
    assert caplog.text.count("No space left") == 1


def test_frames_are_analysed_while_an_event_waits_for_its_clip(shapes_model, tmp_path, monkeypatch):
    append, analysed, has_gone_on = ClipWriter.append, [], threading.Event()

    def slow(writer, *arguments):
        # Far more than admission control lets in at once.
        wait_for(lambda: len(analysed) > 50)
        has_gone_on.set()
        append(writer, *arguments)

    def rule(frame):
        analysed.append(frame.frame)
        if len(analysed) == 5:
            frame.emit("mark")

    def graph(stream):
        stream.infer(vi.model(shapes_model, size=160)).rule(rule)
        stream.clips()

    monkeypatch.setattr(ClipWriter, "append", slow)
    with vi.Pipeline(vi.Graph(graph), device="cpu", out=tmp_path) as pipeline:
        pipeline.add_source(LOOP.write(tmp_path / "a.mp4"), pace="loop")
        [event] = next(result.events for result in pipeline if result.events)
    assert has_gone_on.is_set() and frames_of(tmp_path / event["clip"])
