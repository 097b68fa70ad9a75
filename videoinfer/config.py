"""The settings of a run, in the one form that commands, Python and workers all use."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any, Self, get_args

from .errors import SettingsError
from .frames import UntaggedMatrix
from .util.timezones import zone_named
from .util.units import parse_duration, parse_size

MIN_RATE, MAX_RATE = 1e-6, 1000
MAX_OPEN_SOURCES = MAX_WORKERS = 1024
# Matroska rounds times to a millisecond, which may put a frame just before its interval.
ROUNDING_SECONDS = 0.001


@dataclass(frozen=True)
class Sampling:
    """The first frame in each 1/`fps` of a second, or without `fps` the keyframes."""

    fps: float | None

    @classmethod
    def of(cls, fps: float | None, keyframes: bool) -> Self | None:
        """None for every frame."""
        if fps is None:
            return cls(None) if keyframes else None
        if keyframes:
            raise SettingsError("fps and keyframes are two ways to choose frames: give one")
        return cls(_checked_rate("fps", fps))

    def takes(self, seconds: float, before: float | None, is_keyframe: bool) -> bool:
        """`before` is the time of an earlier frame: the last, or the last that was taken."""
        if before is None:
            return True
        if self.fps is None:
            return is_keyframe
        now, then = (math.floor((t + ROUNDING_SECONDS) * self.fps) for t in (seconds, before))
        return now != then


def _checked_rate(name: str, rate: object) -> float:
    if not isinstance(rate, Real) or not MIN_RATE <= float(rate) <= MAX_RATE:
        raise SettingsError(f"{name} is from {MIN_RATE:f} to {MAX_RATE}, not {rate!r}")
    return float(rate)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """All that a run is told apart from its graph and its sources. It is checked when it is made.

    Flags and keyword arguments have the names of these fields. `Pipeline` describes the others.

    Attributes:
        out: The output folder.
        overwrite: Start again, and replace earlier results.
        write_params: Put each source's params into its records.
        parquet: Also write a table for each file of results.
        rotate_seconds: How often a live source's results and video go to a new file.
        keep: How long live sources' output is kept, such as 7d.
        max_disk: How much of it is kept, such as 200G.
        workers: How many processes read the sources; by default, by the hardware.
        ray: The address of a Ray cluster, on which those run.
        cores: A worker's share of the machine's cores.
        checkpoints: Whether files make checkpoints now and then.
        legacy: See `ResumePlan.legacy`.
    """

    device: str = "auto"
    engine: str = "auto"
    decoder: str = "auto"
    require_zero_copy: bool = False
    fps: float | None = None
    keyframes: bool = False
    rate: float | None = None
    clock: str | None = None
    timezone: str | None = None
    join: bool = False
    untagged_matrix: UntaggedMatrix | None = None
    open_sources: int | None = None
    images: bool = False
    out: Path | None = None
    overwrite: bool = False
    write_params: bool = False
    parquet: bool = False
    rotate_seconds: int = 3600
    keep: str | None = None
    max_disk: str | None = None
    workers: int | None = None
    ray: str | None = None
    cores: int | None = None
    checkpoints: bool = False
    legacy: bool = False

    def __post_init__(self) -> None:
        Sampling.of(self.fps, self.keyframes)
        zone_named(self.timezone)
        if self.rate is not None:
            object.__setattr__(self, "rate", _checked_rate("rate", self.rate))
        if (matrix := self.untagged_matrix) not in (None, *get_args(UntaggedMatrix)):
            raise SettingsError(f"the untagged matrix is bt601 or bt709, not {matrix!r}")
        for name, limit in (("open_sources", MAX_OPEN_SOURCES), ("workers", MAX_WORKERS)):
            count = getattr(self, name)
            if count is not None and not (isinstance(count, int) and 1 <= count <= limit):
                raise SettingsError(f"{name} is from 1 to {limit}, not {count!r}")
        if self.rotate_seconds < 1:
            raise SettingsError(f"files cannot rotate every {self.rotate_seconds} seconds")
        if self.parquet and not self.out:
            raise SettingsError("--parquet writes files, so it needs --out")
        if any([self.keep_seconds, self.max_disk_bytes]) and not self.out:
            raise SettingsError("--keep and --max-disk delete from a folder, so they need --out")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """From those of a function's `locals()` that are named like fields."""
        return cls(**{f.name: arguments[f.name] for f in fields(cls) if f.name in arguments})

    @property
    def sampling(self) -> Sampling | None:
        """Which frames the graph sees, if not all."""
        return Sampling.of(self.fps, self.keyframes)

    @property
    def keep_seconds(self) -> float | None:
        return None if self.keep is None else parse_duration(self.keep, "--keep")

    @property
    def max_disk_bytes(self) -> int | None:
        return None if self.max_disk is None else parse_size(self.max_disk, "--max-disk")
