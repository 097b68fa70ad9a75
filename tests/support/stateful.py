"""Seeded Lua scripts whose rules keep every kind of state, and frames to run them on."""

import json
import random
import sys
from pathlib import Path

from videoinfer.graph.builder import Graph, nodes_for
from videoinfer.graph.ops.rule import Rule, RuleError, RuleFrame, RuleObject

# `show` tells apart all that a script can, but for the order of keys that are tables.
PRELUDE = r"""
local net = vi.model { file = "detr-resnet-50" }
local a, b, c, pool = 0, {}, nil, { {}, { 1, 2, 3 } }
local function bump() a = a + 1 return a end
local function counter(n) return function() n = n + 1 return n end, function() return n end end
local function pick(list) return list[math.random(#list)] end
local function show(value, seen, out)
  if type(value) == "string" then
    out[#out + 1] = table.concat({ utf8.len(value) or "bytes", value:byte(1, 60) }, ".")
  elseif type(value) == "number" then
    out[#out + 1] = math.type(value) .. string.unpack("j", string.pack("d", value)) .. value
  else
    out[#out + 1] = tostring(value)
  end
  if type(value) == "table" and not seen[value] and value ~= math then
    seen[value] = true
    local others = 0
    for key, item in pairs(value) do
      if type(key) == "table" then others = others + 1 else
        show(key, seen, out)
        show(item, seen, out)
      end
    end
    out[#out + 1] = others
  end
  return out
end
"""
VALUES = r"""nil; true; false; 1; 1.0; -0.0; 0/0; -(0/0); 1/0; math.mininteger; math.maxinteger;
    2^53; "é\0"; "\xff\xc2"; ("long\x80"):rep(20); ("é"):rep(30); {}; { x = c }; pick(pool); net;
    stream; found; math; math.floor; print; pairs; bump; (counter(1)); frame; frame.objects[1];
    stream.params; vi; vi.model; frame.emit; found.track; (ipairs {}); (pairs {}); (utf8.codes "");
    math.random(); math.random(0); frame.time; a; b; c; kept; math.pi; string.own; 0.1"""
KEYS = """math.random(12); math.random(-3, 300); math.random(9) / 2; "k" .. math.random(30); true;
    false; "\\xfe"; frame.frame; ("key"):rep(20)"""
STATEMENTS = """c = VALUE; kept = VALUE; b[KEY] = VALUE; b[KEY] = VALUE; b[KEY] = nil;
    pick(pool)[KEY] = VALUE; pick(pool)[KEY] = nil; pool[#pool + 1] = {}; b = pick(pool); bump();
    b[pick(pool)] = a; c = b[pick(pool)]; math.randomseed(a); math.randomseed(); math.pi = VALUE;
    string.own = VALUE; stream.params.own = VALUE; up, read = counter(a); c = up and up();
    c = read and read(); bump = function() a = a + 2 return a end; cursor = next(b, nil) and 1;
    for key in pairs(b) do if type(key) == "string" and bump() % 2 == 0 then b[key] = nil end end;
    earlier = frame.objects[1]; c = earlier and earlier.track_id; c = found.name;
    c = found.name; frame.objects[1]:tag("n", "x" .. a)"""
FAILURES = """if earlier then earlier:drop() end; c = frame.nothing; error("at " .. a)"""


def script(seed):
    rng = random.Random(seed)

    def one_of(choices):
        return rng.choice(choices.split(";")).strip()

    def statement():
        if rng.random() < 0.1:
            return f"if frame.frame % 9 == {rng.randrange(9)} then {one_of(FAILURES)} end"
        text = one_of(STATEMENTS).replace("VALUE", one_of(VALUES)).replace("KEY", one_of(KEYS))
        return f"if (math.random(5) + frame.frame) % 5 < 2 then {text} end"

    report = """frame:emit("state", { all = table.concat(
        show({ a = a, b = b, c = c, pool = pool, kept = kept }, {}, {}), " ") })"""
    bodies = ["\n".join(statement() for _ in range(15)) for _ in range(rng.randint(1, 3))]
    rules = "".join(f"found:rule(function(frame)\n{body}\n{report}\nend)\n" for body in bodies)
    return f"{PRELUDE}function graph(stream)\nlocal found = stream:infer(net)\n{rules}end"


def rules_of(graph, params=None):
    nodes = nodes_for(graph, "gate", params or {"lane": "2"})
    return [node.callback for node in nodes if isinstance(node, Rule)]


def run(rules, numbers):
    """All that the rules do to these frames, as one text for each."""
    records = []
    for number in numbers:
        rng, record = random.Random(number), []
        for rule in rules:
            usual = {"label": "car", "class_id": 2, "model": "net", "predicted": False}
            usual |= {"box": [1.0, 2.0, 3.0, 4.0], "keypoints": None}
            objects = [
                RuleObject(**usual, score=rng.random(), track_id=track, attributes={})
                for track in rng.sample([None, 1, 2, 3], 2)
            ]
            frame = RuleFrame(
                **{"source": "gate", "frame": number, "time": number / 25, "width": 9, "height": 9},
                **{"objects": objects, "attributes": {}, "segmentation": {}},
            )
            try:
                rule(frame)
                record += [*frame.emitted, *(found.tags for found in objects if found.tags)]
            except RuleError as error:
                record.append(str(error))
        records.append(json.dumps(record))
    return records


if __name__ == "__main__":
    first, last, *paths = sys.argv[1:]
    for path in map(Path, paths):
        resumed = rules_of(Graph.from_lua(path))
        resumed[0].memory.restore(path.with_suffix(".saved").read_bytes())
        print(json.dumps(run(resumed, range(int(first), int(last)))))
