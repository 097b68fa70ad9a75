"""`make_job`: chooses where the command `run` does its work."""

from collections.abc import Callable, Sequence
from functools import partial

from ..config import RunConfig
from ..graph.builder import Graph, nodes_for
from ..graph.ops.output import options_for
from ..runtime.core import open_configured_device
from ..sinks.video import VideoSink
from ..sources.spec import SourceSpec
from .cluster.job import DistributedJob
from .cluster.launchers import ProcessLauncher, RayLauncher
from .cluster.sizing import default_count, devices_meant
from .head_start import HeadStart
from .job import BaseJob, Job


def make_job(
    sources: Sequence[SourceSpec],
    graph: Graph,
    make_graph: Callable[[], Graph],
    config: RunConfig,
    head_start: HeadStart,
    *,
    has_plugins: bool,
) -> BaseJob:
    """Chooses where a job runs: in this process, in workers, or on a Ray cluster.

    Each worker calls `make_graph` for its own, since scripts and plugins cannot be sent.
    """
    count = config.workers
    if config.ray is not None:
        actors = partial(RayLauncher, config.ray, config.device, count)
        return DistributedJob(sources, make_graph, config, actors)
    device = open_configured_device(config)
    devices = devices_meant(config.device, device)
    # A plugin may count on seeing all of the sources.
    if count is None and not has_plugins and default_count(devices, sources, encodes=False) > 1:
        nodes = nodes_for(graph, sources[0].name, sources[0].params)
        encodes = bool(options_for(VideoSink, nodes))
        default = default_count(devices, sources, encodes=encodes)
        count = default if default > 1 else None
    if count is None:
        head_start.close()
        return Job(sources, graph, config, device)
    count = min(count, len(sources))
    processes = partial(ProcessLauncher, devices, count, start=head_start.start_helper)
    return DistributedJob(sources, make_graph, config, processes, automatic=not config.workers)
