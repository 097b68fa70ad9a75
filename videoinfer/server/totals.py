"""Counters summed over a server's shards. Those of dead workers stay in, so that none falls."""

from msgspec.structs import replace

from ..stats import ModelStats, PublisherStats, merged_models
from .processes import ShardProcesses


def model_totals(processes: ShardProcesses) -> dict[str, ModelStats]:
    """Of the models of the present graph, with the work of shards that have them no longer."""
    shards = [(link.report, link.retired) for link in processes.links]
    present = merged_models(report.models for report, _ in shards)
    kinds = {(model.name, model.fingerprint) for model in present.values()}
    totals = merged_models(
        {name: own for name, own in summary.models.items() if (own.name, own.fingerprint) in kinds}
        for report, retired in shards
        for summary in (*retired, report.summary)
    )
    return {name: totals.get(name, model) for name, model in present.items()}


def publisher_totals(processes: ShardProcesses) -> dict[str, PublisherStats]:
    """A broker is connected if every shard that publishes to it is."""
    links, totals = processes.links, dict[str, PublisherStats]()
    for link in links:
        for name, own in link.report.summary.publishers.items():
            others = totals.get(name, PublisherStats(connected=True))
            totals[name] = replace(others.merge(own), connected=others.connected and own.connected)
    for summary in (summary for link in links for summary in link.retired):
        for name in summary.publishers.keys() & totals.keys():
            own = summary.publishers[name]
            totals[name] = replace(own, dropped=own.dropped + own.queued, queued=0).merge(
                totals[name]
            )
    return totals
