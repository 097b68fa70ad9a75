"""The random numbers, order of keys and params that scripts get."""

import json
import random

import pytest
from lupa.lua55 import LuaRuntime

from tests.support.stateful import rules_of, run
from videoinfer.errors import SettingsError
from videoinfer.graph.builder import Graph, nodes_for


@pytest.fixture
def load(tmp_path):
    def load(body):
        (tmp_path / "g.lua").write_text(f"function graph(stream) {body} end")
        return Graph.from_lua(tmp_path / "g.lua")

    return load


@pytest.fixture
def result_of(load):
    def result_of(body, params=None):
        """What the statements return in a rule, or else its failure."""
        graph = load(f"""stream:infer('detr-resnet-50'):rule(function(frame)
            frame:emit('result', {{ value = (function() {body} end)() }}) end)""")
        (outcome,) = json.loads(run(rules_of(graph, params), [0])[0])
        return outcome if isinstance(outcome, str) else outcome["value"]

    return result_of


@pytest.mark.parametrize("seed", ["0", "42", "-7, 9", "2.0"])
def test_random_numbers_are_those_of_lua(result_of, seed):
    body = f"""local drawn, draw = {{ math.randomseed({seed}) }}, math.random
        for i = 1, 200 do
          for _, value in ipairs {{ draw(), draw(0), draw(i), draw(-i, i + 0.0), draw(3, 3),
            draw("6"), draw(math.mininteger, math.maxinteger), draw(-5, math.maxinteger) }} do
            drawn[#drawn + 1] = value
          end
        end
        return drawn"""
    assert result_of(body) == list(LuaRuntime().execute(body).values())


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("math.random(-1)", "bad argument #1 to 'random' (interval is empty)"),
        ("math.random(1.5)", "bad argument #1 to 'random' (number has no integer representation)"),
        ("for _ in pairs(nil) do end", "bad argument #1 to 'pairs' (table expected, got nil)"),
        ("next(1)", "bad argument #1 to 'next' (table expected, got number)"),
    ],
)
def test_wrong_arguments_give_the_line(result_of, statement, cause):
    assert result_of(statement) == f"g.lua:2: {cause}"


@pytest.mark.parametrize("walk", ["pairs(t)", "next, t"])
@pytest.mark.parametrize("seed", range(5))
def test_keys_come_in_order_whatever_the_history(result_of, walk, seed):
    rng = random.Random(seed)
    kinds = [[-3, 0, 0.5, *range(1, 20), 2**40], ["", "B", "a", "ab", "é"], [False, True]]
    keys = [key for kind in [kinds, kinds[:1], kinds[1:2], kinds[1:], kinds][seed] for key in kind]
    written = [json.dumps(key, ensure_ascii=False) for key in rng.sample(keys, len(keys))]
    history = " ".join(f"t[{key}] = false t[{rng.randrange(20, 99)}] = 1" for key in written)
    found = result_of(f"""local t, keys = {{}}, {{}} {history} for i = 20, 99 do t[i] = nil end
        for key in {walk} do keys[#keys + 1] = key end return keys""")
    assert json.dumps(found) == json.dumps(keys)


@pytest.mark.parametrize("walk", ["pairs(t)", "next, t"])
def test_a_table_may_change_and_be_walked_again_during_a_walk(result_of, walk):
    found = result_of(f"""local t, seen = {{ a = 1, b = 2, c = 3, d = 4, [{{}}] = 5 }}, {{}}
        for key, value in {walk} do
          t[key], t.b, t.d = nil, nil, t.d and t.d * 10
          if key == "d" then t.d = nil end
          local left = 0
          for _ in {walk} do left = left + 1 end
          seen[#seen + 1] = {{ value, left }}
        end
        return seen""")
    assert found == [[1, 3], [3, 2], [400, 1], [5, 0]]


def test_the_fields_of_an_event_are_in_order(result_of):
    assert list(result_of("return { z = 1, m = 1, a = 1, q = 1 }")) == ["a", "m", "q", "z"]


def test_tables_are_shown_by_number(result_of):
    found = result_of("return { tostring(frame), tostring(next), tostring(frame), tostring(1.0) }")
    assert found == ["table: 1", "function: 2", "table: 1", "1.0"]


def test_params_reach_every_branch_and_rule(load):
    params = {"every": "5", "lane name": "é", "night": True, "limit": 0.5}
    graph = load("""local found = stream:infer("detr-resnet-50", {
          every = tonumber(stream.params.every), name = stream.params.missing })
        found:track().params.every = nil
        found:rule(function(frame) frame:emit("params", found.params) end)""")
    first, again = nodes_for(graph, "a", params), nodes_for(graph, "a", params)
    assert first[0].options.every == again[0].options.every == 5 and params["every"] == "5"
    event = {"type": "params", "lane name": "é", "night": True, "limit": 0.5}
    assert json.loads(run([first[-1].callback], [0])[0]) == [event]
    assert nodes_for(graph, "b")[0].options.every == 1


@pytest.mark.parametrize(
    ("statement", "hint"),
    [
        ("stream:infer('detr-resnet-50', { every = stream.params.n })", "needs tonumber"),
        ("stream:where { min_score = stream.params.n }", "needs tonumber"),
        ("stream:region { box = { 0, 0, 1, stream.params.n } }", "needs tonumber"),
        ("vi.model { file = 'detr-resnet-50', confidence = stream.params.n }", "needs tonumber"),
        ("stream:tiles { whole = stream.params.n }", '== "true"'),
        ("if stream.params.n > 0 then end", "needs tonumber"),
    ],
)
def test_text_for_a_number_says_what_to_do(load, statement, hint):
    with pytest.raises(SettingsError, match=rf"^g\.lua:1: .*{hint}"):
        nodes_for(load(statement), "a", {"n": "1"})


def test_a_param_too_large_for_lua(load):
    with pytest.raises(SettingsError, match="params of a is too large"):
        nodes_for(load(""), "a", {"n": 2**70})
