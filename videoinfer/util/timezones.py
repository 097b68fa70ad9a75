"""Time zones by their IANA names."""

from datetime import UTC, tzinfo

from ..errors import SettingsError

# Never the machine's own, so that results do not depend on where a job runs or resumes.
DEFAULT_TIMEZONE = "UTC"


def zone_named(name: str | None) -> tzinfo:
    """The default one for None. Raises SettingsError."""
    if name is None or name == DEFAULT_TIMEZONE:
        return UTC
    from difflib import get_close_matches
    from zoneinfo import ZoneInfo, available_timezones

    try:
        if name != "localtime":
            return ZoneInfo(name)
    except (KeyError, ValueError, OSError, TypeError):
        pass
    known = sorted(available_timezones() - {"localtime"})
    by_spelling = {key.lower(): zone for zone in known for key in (zone, zone.rpartition("/")[2])}
    close = get_close_matches(str(name).lower().replace(" ", "_"), by_spelling, 1, 0.8)
    hint = f"did you mean {by_spelling[close[0]]}?" if close else "give one such as Europe/Berlin"
    raise SettingsError(f"there is no time zone {name!r}: {hint}")
