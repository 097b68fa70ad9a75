"""Numbers and times as the report shows them."""

from datetime import datetime, tzinfo


def number(value: float) -> str:
    """Counts in full, and other values to about three digits."""
    return f"{round(value):,}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{round(seconds, 2 if seconds < 1 else 1):g} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s".removesuffix(" 0 s")
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min".removesuffix(" 0 min")


def video_time(seconds: float) -> str:
    """As a player shows it, with tenths where there are any."""
    minutes, tenths = divmod(round(max(seconds, 0) * 10), 600)
    hours, minutes = divmod(minutes, 60)
    start = f"{hours}:{minutes:02}" if hours else str(minutes)
    return f"{start}:{tenths / 10:04.1f}".removesuffix(".0")


def clock_time(seconds: float, zone: tzinfo, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(seconds, zone).strftime(pattern)
