"""Jobs over joined files that are killed, or whose folders change."""

import shutil
from itertools import pairwise

import av
import pytest

from tests.support.jobs import command, records, results, start_command, summary
from tests.support.recordings import (
    PATTERN,
    copy_packets,
    cut_without_loss,
    stamped,
    write,
    write_pieces,
)
from tests.support.waiting import wait_for
from videoinfer.sinks.timezone import read_timezone

SCRIPT = """function graph(stream)
  local tracks = stream:infer(vi.model { file = "MODEL", size = SIZE }, { every = EVERY }):track()
  tracks:line { name = "gate", points = { { 0.5, 1 }, { 0.5, 0 } } }
  tracks:zone { name = "left", points = { { 0, 0 }, { 0.6, 0 }, { 0.6, 1 }, { 0, 1 } } }
end"""
CLOCK = "--join", "--clock", PATTERN, "--timezone", "Europe/Berlin"


def job(folder, model, size=160, every=1):
    text = SCRIPT.replace("MODEL", str(model)).replace("SIZE", str(size))
    (folder / "graph.lua").write_text(text.replace("EVERY", str(every)))
    flags = "--graph", folder / "graph.lua", "--device", "cpu"
    return lambda source, out, *more: ["run", source, "--out", folder / out, *flags, *more]


def killed_and_resumed(arguments, out, share_of):
    """Gives the frame from which it went on."""
    process = start_command(*arguments, checkpoint_seconds=0)
    part, size = out / "gate.jsonl.part", share_of.stat().st_size / 3

    def is_far_enough():
        return not process.is_alive() or (sum(map(len, results(out, part.name).values())) > size)

    wait_for(process.has_checkpoint, pause=0.002)
    try:
        wait_for(is_far_enough, pause=0.002)
    finally:
        process.kill()
        process.join()
    assert command(*arguments).exit_code == 0
    return summary(out)["sources"]["gate"]["resumed_from"]


def without_names(path):
    own = "source", "file", "wall_time"
    return [{key: value for key, value in r.items() if key not in own} for r in records(path)]


def test_six_files_count_as_the_whole_also_when_killed(shapes_model, tmp_path):
    arguments = job(tmp_path, shapes_model)
    whole = write(tmp_path / "whole.mp4", range(600))
    for first, end in pairwise([0, 75, 180, 285, 400, 525, 600]):
        copy_packets(whole, tmp_path / "gate" / stamped(first), first, end)
    assert command(*arguments(whole, "one")).exit_code == 0
    out = tmp_path / "six"
    expected = tmp_path / "one/whole.mp4.jsonl"
    assert killed_and_resumed(arguments(tmp_path / "gate", "six", *CLOCK), out, expected)
    assert without_names(out / "gate.jsonl") == without_names(expected)
    own, of_whole = (
        summary(out)["sources"]["gate"],
        summary(tmp_path / "one")["sources"]["whole.mp4"],
    )
    assert own["lines"] == of_whole["lines"] and own["lines"]["gate"]["in"] == 12
    assert own["zones"] == of_whole["zones"] and own["joined"]["files"] == 6
    assert summary(out)["timezone"] == read_timezone(out) == "Europe/Berlin"


def test_the_walkers_count_as_the_whole(third_party, tmp_path):
    arguments = job(tmp_path, third_party.models / "yolov8n.onnx", size=320, every=4)
    whole = third_party.root / "footage/walkers_576p.mp4"
    cut_without_loss(whole, tmp_path / "gate", 50)
    assert command(*arguments(whole, "one")).exit_code == 0
    assert command(*arguments(tmp_path / "gate", "six", "--join")).exit_code == 0
    expected = without_names(tmp_path / "one/walkers_576p.mp4.jsonl")
    assert without_names(tmp_path / "six/gate.jsonl") == expected
    assert sum(len(record.get("events", ())) for record in expected) > 10


def test_a_folder_may_gain_files_at_its_end_only(shapes_model, tmp_path):
    arguments, folder, out = job(tmp_path, shapes_model), tmp_path / "gate", tmp_path / "out"
    again = arguments(folder, "out", *CLOCK)
    first, *_ = write_pieces(folder, [(0, 40), (20, 60), (100, 150), (150, 250)])
    assert command(*again).exit_code == 0
    write_pieces(folder, [(250, 270), (300, 320)])
    assert command(*again).exit_code == 0
    assert command(*arguments(folder, "fresh", *CLOCK, "--workers", 1)).exit_code == 0
    expected = results(tmp_path / "fresh")
    assert results(out) == expected
    own, fresh = (summary(tmp_path / name)["sources"]["gate"] for name in ("out", "fresh"))
    assert own["resumed_from"] > 60 and own["joined"]["gap_count"] == 2
    assert (own["joined"], own["message"]) == (fresh["joined"], fresh["message"])

    def is_refused(said):
        outcome = command(*again)
        message = summary(out)["sources"]["gate"]["message"]
        return outcome.exit_code == 1 and said in message and results(out) == expected

    inserted = write(folder / stamped(70), range(70, 80))
    assert is_refused(f"{inserted.name} is new")
    inserted.unlink()
    kept = shutil.move(first, tmp_path)
    assert is_refused(f"a file before {stamped(20)} has gone")
    write(first, range(1, 41))
    assert is_refused(f"{first.name} differs")
    shutil.copy(kept, first)
    assert command(*again).exit_code == 0 and results(out) == expected
    assert command(*again, "--timezone", "Europe/London").exit_code == 2


def test_a_video_and_a_table_span_a_night(shapes_model, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    night = 10 * 3600 * 10
    pieces = write_pieces(tmp_path / "gate", [(0, 10), (10, 20), (night, night + 10)])
    flags = "--model", shapes_model, "--device", "cpu", "--pixelate", "rectangle", "--parquet"
    assert (
        command("run", tmp_path / "gate", "--out", tmp_path / "out", *CLOCK, *flags).exit_code == 0
    )
    with av.open(tmp_path / "out/gate.annotated.mp4") as video:
        times = [frame.time for frame in video.decode(video=0)]
    assert times == pytest.approx([n / 10 for n in (*range(20), *range(29, 39))], abs=1e-3)
    table = parquet.read_table(tmp_path / "out/gate.parquet")
    assert table["file"].to_pylist() == [piece.name for piece in pieces for _ in range(10)]
    assert table["wall_time"][-1].as_py().isoformat() == "2024-05-01T20:00:00.900000+00:00"
