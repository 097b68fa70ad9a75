"""Saving and restoring what Lua rules remember."""

import json
import logging
import random
import subprocess
import sys
import tracemalloc

import msgspec
import pytest

from tests.conftest import ROOT
from tests.support.stateful import rules_of, run, script
from videoinfer.errors import UnreadableState, UnsavableState
from videoinfer.graph.builder import Graph, nodes_for
from videoinfer.graph.lua import sandbox
from videoinfer.graph.ops.rule import RuleMemory
from videoinfer.util.saved_state import unwrap, wrap


@pytest.fixture
def load(tmp_path):
    def load(text, name="g.lua"):
        (tmp_path / name).write_bytes(text.encode())
        return Graph.from_lua(tmp_path / name)

    return load


def with_rule(body, before=""):
    return (
        f"function graph(stream) {before}\n"
        f"stream:infer('detr-resnet-50'):rule(function(frame)\n{body}\nend) end"
    )


def resumed(graph, rules):
    fresh = rules_of(graph)
    fresh[0].memory.restore(rules[0].memory.save())
    return fresh


@pytest.mark.parametrize("seed", range(30))
def test_a_resumed_run_equals_an_unbroken_one(load, seed):
    graph, rng = load(script(seed)), random.Random(seed)
    unbroken = run(rules_of(graph), range(40))
    assert sum('"state"' in record for record in unbroken) > 5
    rules = rules_of(graph)
    for number, expected in enumerate(unbroken):
        if rng.random() < 0.4:
            rules = resumed(graph, rules)
        elif rng.random() < 0.5:
            rules[0].memory.save()
        assert run(rules, [number]) == [expected]


def test_another_process_resumes(load, tmp_path):
    expected = []
    for seed in range(100, 110):
        rules = rules_of(load(script(seed), f"{seed}.lua"))
        run(rules, range(20))
        (tmp_path / f"{seed}.saved").write_bytes(rules[0].memory.save())
        expected.append(run(rules, range(20, 40)))
    paths = sorted(tmp_path.glob("*.lua"))
    command = [sys.executable, "-m", "tests.support.stateful", "20", "40", *paths]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    assert list(map(json.loads, output.splitlines())) == expected


@pytest.mark.parametrize(
    ("keep", "holds"),
    [
        ("t = {} t.t = t t[t] = t", "t.t == t and t[t] == t"),
        ("t = {} for _ = 1, 2e5 do t = { t } end", "depth(t) == 2e5"),
        ("t = {} for i = 1, 1e5 do t[i] = i end", "#t == 1e5 and t[77777] == 77777"),
        ("x, y = 1, 1.0", "math.type(x) == 'integer' and math.type(y) == 'float'"),
        ("x, y = -0.0, 0 / 0", "1 / x < 0 and y ~= y"),
        ("x = '\\xff\\xc3\\xa9\\0'", "x == '\\xff\\xc3\\xa9\\0'"),
        ("x = frame.objects[1]", "x.keypoints == nil and x.drop and x.box[4] == 4"),
        ("x = { [stream] = stream.params }", "x[stream] == stream.params and stream.name"),
        ("x, math.abs, graph = math.abs, nil, nil", "x(-1) == 1 and not (math.abs or graph)"),
        ("x, string = string, nil x.twice = depth", "('').twice == depth and string == nil"),
        ("x, y, z = utf8.codes 'é'", "select(2, x(y, z)) == 233"),
        ("x = tostring(frame) y = frame", "tostring(y) == x and tostring {} ~= x"),
        ("local k <const> = 7 x = function(...) return k + select('#', ...) end", "x(1, 1) == 9"),
        ("local n x, y = function() n = 5 end, function() return n end", "x() or y() == 5"),
        ("local function f(n) return n < 2 and 1 or n * f(n - 1) end x = f", "x(5) == 120"),
        ("x = {} for i = 1, 3 do x[i] = function() return i end end", "x[1]() + x[3]() == 4"),
        ("x = function(a) return function() return a * 1.5 end end", "x(2)() == 3"),
        ("local n = 3 x = function() return n end error 'midway'", "x() == 3"),
    ],
)
def test_what_is_kept_comes_back(load, keep, holds):
    depth = "function depth(t) local n = 0 while t[1] do n, t = n + 1, t[1] end return n end"
    body = f"if frame.frame == 0 then {keep} else assert({holds}) frame:emit 'ok' end"
    graph = load(with_rule(body, depth))
    run(rules := rules_of(graph), [0])
    assert run(resumed(graph, resumed(graph, rules)), [1]) == ['[{"type": "ok"}]']


def test_a_restored_function_has_the_lines_of_the_present_script(load):
    body = "if f then f() end f = function()" + "\n" * 300 + "error 'late' end"
    run(rules := rules_of(load(with_rule(body))), [0])
    edited = load("-- a note\n" + with_rule(body), "new.lua")
    assert run(resumed(edited, rules), [1]) == ['["new.lua:304: late"]']


def test_format_1_still_opens(load):
    rules = rules_of(Graph.from_lua(ROOT / "tests/stored/rule.lua"))
    rules[0].memory.restore((ROOT / "tests/stored/rule-1.msgpack").read_bytes())
    unbroken = run(rules_of(Graph.from_lua(ROOT / "tests/stored/rule.lua")), range(6))
    assert run(rules, range(3, 6)) == unbroken[3:] != unbroken[:3]


def test_an_iterator_of_gmatch_cannot_be_saved(load):
    run(rules := rules_of(load(with_rule("words = words or ('a b'):gmatch '%a'"))), [0])
    with pytest.raises(UnsavableState, match=r"^g\.lua: it keeps an iterator from string\.gmatch"):
        rules[0].memory.save()


@pytest.mark.parametrize(
    "fill",
    [
        "t = table.create(300000) for i = 2, 300000 do t[i] = i end",
        "t = {} for i = 1, 3e4 do t[i] = { i, i, i, i, i } end",
        "t = {} for i = 1, 65536 do t[i * 1000] = true end",
        "t = {} for i = 1, 3e4 do t[i] = function() return i end end",
        "t = {} local s = ('x'):rep(1 << 20) for i = 1, 1e4 do t[i] = s end",
    ],
)
def test_restoring_takes_no_more_memory(load, monkeypatch, fill):
    graph = load(with_rule("frame:emit(type(t))", fill))
    run(rules := rules_of(graph), [0])
    runtime = rules[0].memory.program().sandbox._lua
    runtime.gccollect()
    limit = runtime.get_memory_used() + 30_000
    restored = resumed(graph, rules)
    monkeypatch.setattr(sandbox, "MEMORY_BYTES", limit)
    assert run(rules, [1]) == run(restored, [1]) == ['[{"type": "table"}]']


def test_damaged_bytes_are_refused(load):
    graph, rng = load(script(1)), random.Random(0)
    start = run(rules := rules_of(graph), range(10))
    saved, fresh = rules[0].memory.save(), rules_of(graph)
    for position in [*range(50), *rng.sample(range(len(saved)), 50)]:
        flipped = saved[:position] + bytes([saved[position] ^ 4]) + saved[position + 1 :]
        for damaged in (saved[:position], flipped):
            with pytest.raises(UnreadableState, match=r"^g\.lua: "):
                fresh[0].memory.restore(damaged)
    assert run(fresh, range(10)) == start


def test_wrong_content_under_a_right_checksum_never_aborts(load):
    graph, rng, refused = load(script(2)), random.Random(0), 0
    start = run(rules := rules_of(graph), range(10))
    for _ in range(200):
        content = unwrap("Lua", rules[0].memory.save(), dict)
        entries = content[rng.choice(["items", "values"])]
        wrong = [None, -1, 0, 3, 2**62, 2**64 - 1, "function", "method", "variable", 0.5]
        entries[rng.randrange(len(entries))] = rng.choice(wrong)
        fresh = rules_of(graph)
        try:
            fresh[0].memory.restore(wrap("Lua", content))
        except UnreadableState:
            refused += 1
            assert run(fresh, [0]) == start[:1]
    assert refused > 50


def test_another_script_or_a_later_format_is_refused(load):
    saved = rules_of(load(with_rule("n = 1")))[0].memory.save()
    memory = rules_of(load(with_rule("n = 2")))[0].memory
    with pytest.raises(UnreadableState, match="different script"):
        memory.restore(saved)
    with pytest.raises(UnreadableState, match="has format 2"):
        memory.restore(msgspec.msgpack.encode(msgspec.msgpack.decode(saved) | {"format": 2}))


def test_the_fingerprint_follows_the_code_alone(load):
    def fingerprint(body, name="g.lua"):
        return rules_of(load(with_rule(body), name))[0].memory.fingerprint

    plain = "n = 1 - -2"
    alike = ["n=1- -2 -- it's", "\r\n\r\nn = 1 --[==[ ]] \n ]==] - -2", "--[ a\n\tn = 1 - -2"]
    assert {fingerprint(body, "other.lua") for body in alike} == {fingerprint(plain)}
    texts = [
        "'--a'",
        "'--b'",
        "'a b'",
        "'a  b'",
        "[[--a]]",
        "[[--b]]",
        "[=[]]--a]=]",
        "[=[]]--b]=]",
    ]
    texts += ['"\\"--a"', '"\\"--b"', "1", "1.0", "1 - -2", "1 --2", "1 --[[ ]] + 1"]
    assert len({fingerprint(f"n = {text}") for text in texts}) == len(texts) - 1


def test_the_rules_of_a_source_share_one_memory(load):
    graph = load(with_rule("n = 1 end):rule(function()"))
    first, second = rules_of(graph)
    assert isinstance(first.memory, RuleMemory)
    assert first.memory is second.memory is not rules_of(graph)[0].memory


def test_a_released_memory_is_not_saved_as_a_new_one(load):
    run(rules := rules_of(load(with_rule("n = 1"))), [0])
    rules[0].memory.release()
    with pytest.raises(UnsavableState, match="released"):
        rules[0].memory.save()


def test_building_again_prints_nothing(load, caplog):
    graph = load("print 'top' " + with_rule("print 'rule'", "print 'graph'"))
    with caplog.at_level(logging.INFO, "videoinfer"):
        run(rules_of(graph), [0])
    assert caplog.messages == ["g.lua:1: top", "g.lua:1: graph", "g.lua:3: rule"]


def test_rules_keep_to_their_nodes_when_tables_are_keys(load):
    graph = load("""function graph(stream)
        local zones = {}
        for i = 1, 30 do zones[{ name = "zone" .. i, ("x"):rep(i * 9) }] = true end
        for zone in pairs(zones) do
          stream:infer("detr-resnet-50", { name = zone.name })
            :rule(function(frame) frame:emit(zone.name) end)
        end
      end""")
    for nodes in [nodes_for(graph, "a") for _ in range(5)]:
        (record,) = run([node.callback for node in nodes[1::2]], [0])
        assert json.loads(record) == [{"type": node.options.name} for node in nodes[::2]]


def test_a_waiting_source_holds_little(load):
    graph = load(script(0))
    rules_of(graph)
    tracemalloc.start()
    try:
        waiting = [rules_of(graph) for _ in range(100)]
        held = tracemalloc.get_traced_memory()[0]
        del waiting
        held -= tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0 < held / 100 < 1000
