"""Counters summed over a server's shards. Those of dead workers stay in, so that none falls."""

from msgspec.structs import replace

from ..stats import ModelStats, PublisherStats, merged_models
from .processes import ShardProcesses


def model_totals(processes: ShardProcesses) -> dict[str, ModelStats]:
    """Of the models of the present graph."""
    present = [link.report.models for link in processes.links]
    names, earlier = merged_models(present), (own.models for own in processes.coordinator.retired)
    totals = merged_models([*present, *earlier])
    return {name: totals[name] for name in names}


def publisher_totals(processes: ShardProcesses) -> dict[str, PublisherStats]:
    """A broker is connected if every shard that publishes to it is."""
    totals: dict[str, PublisherStats] = {}
    for link in processes.links:
        for name, own in link.report.summary.publishers.items():
            others = totals.get(name, PublisherStats(connected=True))
            totals[name] = replace(others.merge(own), connected=others.connected and own.connected)
    for summary in processes.coordinator.retired:
        for name in summary.publishers.keys() & totals.keys():
            own = summary.publishers[name]
            totals[name] = replace(own, dropped=own.dropped + own.queued, queued=0).merge(
                totals[name]
            )
    return totals
