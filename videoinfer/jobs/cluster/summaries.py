"""One summary from those of several workers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...runtime.accounts import SUMMARY_FORMAT

Summary = Mapping[str, Any]


def joined(
    parts: Sequence[Summary], *, startup_seconds: float, seconds: float, processed: int
) -> dict[str, Any]:
    """All but the sources. The times and the frames are the coordinator's to tell."""
    limits = Counter[str]()
    for part in parts:
        if part["limited_by"]:
            limits[part["limited_by"]] += part["processed"]
    summary = {
        "format": SUMMARY_FORMAT,
        "device": {
            key: _listed(p["device"][key] for p in parts) for key in ("name", "description")
        },
        "models": _models(parts),
        "startup_seconds": round(startup_seconds, 3),
        "seconds": round(seconds, 3),
        "processed": processed,
        "processed_per_second": round(processed / seconds, 1) if seconds else 0.0,
        "limited_by": max(limits, key=limits.__getitem__, default=None),
        "stage_seconds": _summed([part["stage_seconds"] for part in parts]),
        "latency_seconds": _latencies([part for part in parts if part["latency_seconds"]]),
        "copies": _summed([part["copies"] for part in parts]),
    }
    publishers = _summed([part.get("publishers", {}) for part in parts])
    return summary | {"publishers": publishers} if publishers else summary


def _listed(words: Iterable[str]) -> str:
    return ", ".join(sorted(set(words)))


def _summed(values: Sequence[Any]) -> Any:
    """Numbers are added and tables are merged. Of anything else, the last that is given stands."""
    if all(isinstance(value, dict) for value in values):
        keys = dict.fromkeys(key for table in values for key in table)
        return {key: _summed([table[key] for table in values if key in table]) for key in keys}
    if all(type(value) in (int, float) for value in values):
        return round(sum(values), 3)
    return next((value for value in reversed(values) if value is not None), None)


def _models(parts: Sequence[Summary]) -> dict[str, Any]:
    """Workers may meet models in different orders, and so number those of one name differently."""
    alike = defaultdict[tuple[str, str, int], list[Summary]](list)
    for part in parts:
        twins = Counter[tuple[str, str]]()
        for model in part["models"].values():
            twins[key := (model["name"], model["fingerprint"])] += 1
            alike[*key, twins[key]].append(model)
    report, uses = {}, Counter[str]()
    for (name, *_), copies in alike.items():
        uses[name] += 1
        report[name if uses[name] == 1 else f"{name}~{uses[name]}"] = {
            **copies[0],
            **{key: _listed(copy[key] for copy in copies) for key in ("device", "engine")},
            **{k: _summed([c[k] for c in copies]) for k in ("batches", "batch_seconds", "images")},
            "input_sizes": list(dict.fromkeys(s for copy in copies for s in copy["input_sizes"])),
        }
    return report


def _latencies(parts: Sequence[Summary]) -> dict[str, float] | None:
    """The worst worker's, so that they err on the high side as percentiles do already."""
    if not parts:
        return None
    figures = [part["latency_seconds"] for part in parts]
    return {key: max(own[key] for own in figures) for key in figures[0]}
