"""Counters summed over a server's shards. Those of dead workers stay in, so that none falls."""

from collections.abc import Mapping

from msgspec.structs import replace

from ..sinks.history import CameraHistory, with_absent_cameras
from ..sinks.output_dir import OutputDir
from ..stats import ModelStats, PublisherStats, RunSummary, merged_models
from .placed_camera import PlacedCamera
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
            totals[name] = summary.publishers[name].merge(totals[name])
    return totals


def final_summary(
    processes: ShardProcesses, cameras: Mapping[str, PlacedCamera], folder: OutputDir
) -> RunSummary:
    """Once the shards have ended. With workers, it has no times yet."""
    links = processes.links
    parts = [link.last_report.summary for link in links]
    if not processes.has_workers:
        return with_absent_cameras(folder, parts[0])
    retired = [own for link in links for own in link.retired]
    summary = RunSummary.of_workers([*retired, *(part for part in parts if part.device)])
    summary.workers = {"count": len(parts), "deaths": processes.coordinator.deaths}
    latest = {name: own for part in parts for name, own in part.sources.items()}
    for name, camera in cameras.items():
        latest[name] = own = camera.link.last_report.cameras.get(name, camera.report).stats
        # Otherwise the folder knows better, as it does of one that may have run on several.
        if own.state == "ended":
            summary.sources[name] = own
    stored = with_absent_cameras(folder, summary).sources
    unstored = {name: CameraHistory(report=own).final_stats() for name, own in latest.items()}
    summary.sources = unstored | stored
    return summary
