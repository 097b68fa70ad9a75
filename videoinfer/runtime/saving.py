"""The state of a plan's nodes as bytes, and back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

from ..graph.rules import RuleMemory
from ..results import Mask
from ..util.saved_state import damaged, restore_state, save_state
from .checkpoint import GraphState

# A tracker; when tracks were last asked about; what they were answered; a rule's `frame.state`;
# a zone's or line's counter; a motion gate, of which `save_graph` takes the data.
StateKind = Literal["tracks", "asked", "answers", "rule", "counts", "motion"]
States = Sequence[tuple[StateKind, Any]]
_MASK_KEY = "\0mask"


def save_graph(states: States, script: RuleMemory | None) -> GraphState:
    saved: defaultdict[str, list[bytes]] = defaultdict(list)
    for kind, state in states:
        if kind in ("tracks", "counts"):
            state = state.to_data()
        elif kind == "answers":
            state = {track: _without_masks(memory.to_data()) for track, memory in state.items()}
        saved[kind].append(save_state(state))
    return GraphState(dict(saved), script.save() if script else None)


def restore_graph(states: States, script: RuleMemory | None, saved: GraphState) -> None:
    """Raises UnreadableState."""
    remaining = {kind: list(items) for kind, items in saved.nodes.items()}
    try:
        for kind, state in states:
            data = restore_state(remaining[kind].pop(0))
            if kind in ("tracks", "counts", "motion"):
                state.restore(data)
            elif kind == "answers":
                for track, memory in data.items():
                    state[track].restore(_with_masks(memory))
            else:
                state.update(data)
    except (LookupError, TypeError, ValueError) as error:
        raise damaged(error) from error
    if script and saved.script is not None:
        script.restore(saved.script)


def _without_masks(value: Any) -> Any:
    if isinstance(value, Mask):
        return {_MASK_KEY: (value._toggles, value._shape)}
    if isinstance(value, dict):
        return {key: _without_masks(item) for key, item in value.items()}
    return list(map(_without_masks, value)) if isinstance(value, list) else value


def _with_masks(value: Any) -> Any:
    if isinstance(value, dict):
        if _MASK_KEY in value:
            return Mask(*value[_MASK_KEY])
        return {key: _with_masks(item) for key, item in value.items()}
    return list(map(_with_masks, value)) if isinstance(value, list) else value
