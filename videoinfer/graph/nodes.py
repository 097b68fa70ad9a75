"""The immutable description of one source's graph."""

from __future__ import annotations

from dataclasses import dataclass

from ..models.settings import ModelSpec


@dataclass(frozen=True)
class Infer:
    """Run a model on the whole of each frame whose number is a multiple of `every`."""

    model: ModelSpec
    every: int = 1
