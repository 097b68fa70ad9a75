"""How much work files are. Their size stands for their length, since that opens none of them."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..sources.spec import SourceSpec

# A smaller file cannot hold up the end of a job.
_TELLING_SHARE = 1 / 200


def size_in_bytes(source: SourceSpec) -> int:
    """Nothing for a file that cannot be found, which fails when its turn comes."""
    try:
        return 0 if source.is_live else os.path.getsize(source.location)  # noqa: PTH202
    except (OSError, ValueError):
        return 0


def longest_first(files: Sequence[SourceSpec]) -> list[SourceSpec]:
    """Small files keep their order, in which neighbours tend to suit one another's decoders."""
    sizes = [size_in_bytes(source) for source in files]
    least = sum(sizes) * _TELLING_SHARE
    return [files[at] for at in sorted(range(len(files)), key=lambda at: -max(sizes[at], least))]
