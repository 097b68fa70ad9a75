import pytest

from videoinfer.errors import SettingsError
from videoinfer.util.units import parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "seconds"), [("30s", 30), ("15m", 900), ("1.5 h", 5400), ("7D", 604_800)]
)
def test_durations(text, seconds):
    assert parse_duration(text, "--keep") == seconds


@pytest.mark.parametrize(
    ("text", "size"), [("500M", 5 * 10**8), ("200 gb", 2 * 10**11), ("1.5GiB", 3 * 2**29)]
)
def test_sizes(text, size):
    assert parse_size(text, "--max-disk") == size


@pytest.mark.parametrize("text", ["7", "6M", "0d", "-1d", "1,5h", "", "d", "1e3s"])
def test_a_doubtful_duration_is_refused(text):
    with pytest.raises(SettingsError, match="--keep takes a time"):
        parse_duration(text, "--keep")


@pytest.mark.parametrize("text", ["200", "0G", "80%", "1,5T"])
def test_a_doubtful_size_is_refused(text):
    with pytest.raises(SettingsError, match="--max-disk takes a size"):
        parse_size(text, "--max-disk")
