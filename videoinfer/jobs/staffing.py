"""Chooses where a job runs: in this process, in workers, or on a Ray cluster."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..devices import open_device
from ..devices.base import CopyCounter
from ..graph.builder import Graph, nodes_for
from ..graph.nodes import Video
from ..sources.spec import SourceSpec
from .base import FolderJob
from .brief import Brief
from .cluster.sizing import checked_count, devices_meant, usual_count
from .job import Job


def make_job(
    sources: Sequence[SourceSpec],
    graph: Graph,
    brief: Brief,
    *,
    device: str,
    workers: int | None,
    ray: str | None,
    has_plugins: bool,
    **options: Any,
) -> FolderJob:
    """`options` are those of `FolderJob`."""
    count = None if workers is None else checked_count(workers)
    if ray is None:
        opened = open_device(device, CopyCounter(require_zero_copy=brief.require_zero_copy))
        devices = devices_meant(device, opened)
        # A plugin may count on seeing all of the sources.
        if count is None and not has_plugins and usual_count(devices, sources, encodes=False) > 1:
            nodes = nodes_for(graph, sources[0].name, sources[0].params)
            usual = usual_count(devices, sources, encodes=any(isinstance(n, Video) for n in nodes))
            count = usual if usual > 1 else None
        if count is None:
            return Job(sources, graph, brief, opened, **options)

    from .cluster.job import DistributedJob
    from .cluster.processes import ProcessLauncher
    from .cluster.ray_actors import RayLauncher

    brief = replace(brief, out=brief.out and brief.out.absolute())
    if ray is not None:
        return DistributedJob(sources, brief, partial(RayLauncher, ray, device, count), **options)
    assert count
    hosts = partial(ProcessLauncher, devices, min(count, len(sources)))
    return DistributedJob(sources, brief, hosts, automatic=workers is None, **options)
