"""A camera's stored results, state and time zone give the same table in every release."""

from tests.contract.test_stored_jobs import unpack
from tests.support.jobs import command


def test_a_stored_camera_is_counted(tmp_path):
    """Behind `motion`, it gave no frames from 5 s to 9 s, and saw a crossing at 14 s."""
    unpack("camera-1", tmp_path)
    lines = command("counts", tmp_path / "out", "--interval", "2s").stdout.splitlines()
    rows = [line.split(",") for line in lines if ",in," in line]
    assert rows[0][0] == "2026-12-31T23:22:56+01:00"
    assert [row[6] for row in rows] == ["0", "0", "0", "0", "", "0", "0", "1", "0"]
