"""The verb `snapshots`."""

import msgspec

from .base import Op, Planner, Target


class SnapshotsOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `snapshots`."""

    pixelate: bool = True


class Snapshots(Op[SnapshotsOptions]):
    """Sets how a server's snapshots and page show the source, wherever in the graph it stands."""

    verb, schema, is_leaf = "snapshots", SnapshotsOptions, True

    def plan(self, planner: Planner, target: Target) -> Target:
        if planner.snapshots_pixelate is not None:
            raise self.error("a graph has one snapshots")
        planner.snapshots_pixelate = self.options.pixelate
        return target
