"""What Lua rules cost a job: `python -m benchmarks.micro.lua_state`."""

from __future__ import annotations

import gc
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from videoinfer.graph.builder import Graph, nodes_for
from videoinfer.graph.ops.rule import RuleFrame

SCRIPT = """function graph(stream)
  local seen, walk = {}, stream.params.walk
  stream:infer("detr-resnet-50"):track():rule(function(frame)
    for id = 1, frame.frame do seen[id * 3] = id / 25 end
    if walk then for _ in pairs(seen) do end end
  end)
end"""


def rule_of(graph: Graph, **params: bool) -> Any:
    return nodes_for(graph, "gate", params)[-1].callback  # type: ignore[attr-defined]


def frame(number: int) -> RuleFrame:
    empty: dict[str, Any] = {"objects": [], "attributes": {}, "segmentation": {}}
    return RuleFrame(source="gate", frame=number, time=0.0, width=1, height=1, **empty)


def median_ms(action: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        start = time.thread_time()
        action()
        times.append(time.thread_time() - start)
    return sorted(times)[4] * 1000


def measure_state(graph: Graph, entries: int) -> None:
    rule = rule_of(graph, walk=True)
    rule(frame(entries))
    saved = rule.memory.save()
    print(
        f"{entries} entries: {len(saved)} bytes, save {median_ms(rule.memory.save):.2f} ms, "
        f"build and restore {median_ms(lambda: rule_of(graph).memory.restore(saved)):.2f} ms, "
        f"a rule that walks them {median_ms(lambda: rule(frame(0))):.3f} ms"
    )


def measure_waiting(graph: Graph) -> None:
    for sources in (1000, 10_000):
        start = time.thread_time()
        rules = [rule_of(graph) for _ in range(sources)]
        print(f"{sources} sources: built in {time.thread_time() - start:.2f} s")
    tracemalloc.start()
    rules = [rule_of(graph) for _ in range(1000)]
    print(f"a waiting source's rule: {tracemalloc.get_traced_memory()[0] / len(rules):.0f} bytes")
    tracemalloc.stop()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "seen.lua")).write_text(SCRIPT)
        graph = Graph.from_lua(path)
    for entries in (100, 1000, 100_000):
        measure_state(graph, entries)
    gc.collect()
    gc.disable()
    measure_waiting(graph)
    print(f"objects left in cycles: {gc.collect()}")


if __name__ == "__main__":
    main()
