"""All that a job is told apart from its sources and its device, in a form that can be sent."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..config import Sampling
from ..devices.base import Device
from ..frames import UntaggedMatrix
from ..graph.builder import Graph
from ..runtime.core import PipelineCore
from ..runtime.pool_sizes import PoolSizes
from .fingerprint import Fingerprints


@dataclass(frozen=True)
class Brief:
    """
    Attributes:
        make_graph: Each process makes its own, since scripts and plugins cannot be sent.
        rotate_seconds: How often a live source's results go to a new file.
        parquet: Also write a table for each file of results.
        legacy: For workers, `Agenda.legacy`.
    """

    make_graph: Callable[[], Graph]
    out: Path | None
    engine: str = "auto"
    decoder: str = "auto"
    require_zero_copy: bool = False
    open_sources: int | None = None
    untagged: UntaggedMatrix | None = None
    sampling: Sampling | None = None
    rate: float | None = None
    with_params: bool = False
    rotate_seconds: int = 3600
    parquet: bool = False
    legacy: bool = False

    def scheduler(
        self, graph: Graph, device: Device, tuning: PoolSizes, *, checkpoints: bool = True
    ) -> PipelineCore:
        return PipelineCore(
            graph,
            device,
            self.engine,
            tuning,
            decoder=self.decoder,
            untagged=self.untagged,
            sampling=self.sampling,
            rate=self.rate,
            checkpoints=checkpoints,
            with_params=self.with_params,
            out=self.out,
            rotate_seconds=self.rotate_seconds,
        )

    def fingerprints(self) -> Fingerprints:
        sampling = self.sampling and (self.sampling.fps or "keyframes")
        settings = {"untagged": self.untagged, "with_params": self.with_params}
        return Fingerprints(settings | {"sampling": sampling, "rate": self.rate})
