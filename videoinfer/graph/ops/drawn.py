"""The verb `drawn`, which stands for a `line` or a `zone` for each of the source's drawings."""

from collections.abc import Sequence
from typing import Any

from ...analytics.counting import AnchorOptions, CountOptions, LineOptions, ZoneOptions
from ...errors import SettingsError
from ...stats import Drawing
from ...util.options import not_default, parse_options
from ..batch import ObjectFilter
from .base import Op, Planner, Target
from .counting import Count, Line, Zone
from .track import Track

MAX_DRAWINGS = 100


def check_drawings(drawings: Sequence[Drawing]) -> None:
    """Raises SettingsError for what no graph could count at."""
    if len(drawings) > MAX_DRAWINGS:
        raise SettingsError(f"a source may have at most {MAX_DRAWINGS} drawn lines and zones")
    names = set[tuple[str, str]]()
    for drawing in drawings:
        _options_of(drawing, AnchorOptions())
        if (drawing.kind, drawing.name) in names:
            raise SettingsError(f"two {drawing.kind}s are named {drawing.name!r}")
        names.add((drawing.kind, drawing.name))


def _options_of(drawing: Drawing, common: AnchorOptions) -> CountOptions:
    origin = f"the {drawing.kind} {drawing.name!r:.80}"
    if not drawing.name.strip():
        raise SettingsError(f"a {drawing.kind} needs a name")
    values = not_default(common) | {"name": drawing.name, "points": drawing.points}
    if drawing.kind == "zone":
        values["linger_seconds"] = drawing.linger_seconds
        return parse_options(ZoneOptions, values, origin)
    if drawing.linger_seconds is not None:
        raise SettingsError(f"{origin}: only a zone can have linger_seconds")
    return parse_options(LineOptions, values, origin)


class Drawn(Op[AnchorOptions]):
    """Counts at the lines and zones that were drawn for the source on the server's page."""

    verb, schema = "drawn", AnchorOptions

    def implied(self, position: int, drawings: Sequence[Drawing]) -> list[Op[Any]]:
        verbs = {"line": Line, "zone": Zone}
        return [
            verbs[drawing.kind](position, self.origin, _options_of(drawing, self.options))
            for drawing in drawings
        ]

    def plan(self, planner: Planner, target: Target) -> ObjectFilter:
        objects = self.objects(target)
        # Even with no drawing yet, so that the script's author is told and not whoever draws.
        if objects.tracker is None:
            raise self.error("drawn needs tracked objects; call track first")
        planner.drawn_on = objects.node
        return objects


class TrackForDrawings(Track):
    """The tracker that drawings imply where there is no script."""

    def objects(self, target: Target) -> ObjectFilter:
        if not isinstance(target, ObjectFilter):
            raise self.error("this model finds no objects, so lines and zones cannot count any")
        return target


def check_drawn_names(nodes: Sequence[Op[Any]], drawings: Sequence[Drawing], source: str) -> None:
    """Raises SettingsError if a drawing would be counted twice, or has a scripted one's name."""
    places = [place for place, node in enumerate(nodes) if isinstance(node, Drawn)]
    if not places:
        return
    if len(places) > 1:
        raise nodes[places[1]].error("drawn may be used once in a graph")
    names = {(drawing.kind, drawing.name) for drawing in drawings}
    for node in (*nodes[: places[0]], *nodes[places[0] + 1 + len(drawings) :]):
        if isinstance(node, Count) and (node.verb, node.options.name) in names:
            raise node.error(
                f"the script's {node.verb} {node.options.name!r} has the name of one that is "
                f"drawn on {source}; rename either"
            )
