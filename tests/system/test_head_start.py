"""The process that stands by to become the first worker."""

import os
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from tests.conftest import need_gpu
from tests.support.clips import Clip
from tests.support.jobs import records, summary
from videoinfer.jobs.head_start import HeadStart


def tell(connection):
    connection.send((os.getpid(), "videoinfer.runtime.core" in sys.modules))


@pytest.fixture
def begun():
    """Gives the new processes too."""
    before = set(psutil.Process().children())

    def begin(*choices):
        start.begin(*choices)
        return start, set(psutil.Process().children()) - before

    with closing(HeadStart()) as start:
        yield begin


@pytest.mark.parametrize("engine", ["auto", "mistyped"])
def test_the_first_helper_is_the_one_that_stood_by(begun, engine, capfd):
    start, [spare] = begun("cpu", engine, 2, 5)
    process, connection = start.start_helper(tell)
    start.close()
    with connection:
        assert connection.recv() == (spare.pid, True)
    assert process.wait() == 0
    assert capfd.readouterr() == ("", "")


def test_one_that_died_is_seen_to_have(begun):
    start, [spare] = begun("cpu", "auto", 2, 5)
    spare.kill()
    process, connection = start.start_helper(tell)
    with connection, pytest.raises((EOFError, ConnectionError)):
        connection.recv()
    assert process.wait() == -9


@pytest.mark.parametrize(
    ("device", "workers", "source_count", "expected"),
    [("auto", None, 96, 1), ("auto", None, 2, 0), ("cpu", None, 96, 0), ("cpu", 2, 2, 1)],
)
def test_one_stands_by_where_workers_are_likely_and_ends_if_unused(
    begun, device, workers, source_count, expected
):
    start, spares = begun(device, "auto", workers, source_count)
    start.close()
    assert [spare.is_running() for spare in spares] == [False] * expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_command_with_a_head_start_reads_every_frame_rightly(device, shapes_model, tmp_path):
    """On a GPU, through decoders that were opened early and are left to the exit."""
    if device == "cuda":
        need_gpu("cuda")
    (videos := tmp_path / "videos").mkdir()
    clip, out = Clip(frames=20), tmp_path / "out"
    for number in range(3):
        clip.write(videos / f"{number}.mp4")
    flags = ["--model", shapes_model, "--out", out, "--device", device, "--workers", "1"]
    ended = subprocess.run(
        [sys.executable, "-m", "videoinfer", "run", videos, *flags], capture_output=True, text=True
    )
    assert (ended.returncode, "3 ok." in ended.stdout) == (0, True), ended.stderr
    for name, source in summary(out)["sources"].items():
        assert source["decoder"] == ("nvdec" if device == "cuda" else "software")
        found = [
            {o["label"]: o["box"] for o in r["objects"]} for r in records(out / f"{name}.jsonl")
        ]
        assert len(found) == clip.frames
        for index, boxes in enumerate(found):
            assert boxes == {k: pytest.approx(v, abs=2.5) for k, v in clip.boxes(index).items()}
