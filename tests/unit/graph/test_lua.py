"""Building graphs from Lua scripts, and the messages for their mistakes."""

import logging
from pathlib import Path

import pytest

from videoinfer.errors import SettingsError
from videoinfer.graph.builder import Graph, nodes_for
from videoinfer.graph.lua import script as lua_script
from videoinfer.models import settings
from videoinfer.models.custom import Head

CONFIGS = Path(__file__).parents[3] / "configs"
SMALL = """local net = vi.model { file = "net.onnx" } -- café
function graph(stream)
  stream:infer(net)
end
"""


class Reader(Head):
    def decode(self, outputs):
        return None


def count(frame):
    pass


@pytest.fixture
def load(tmp_path):
    (tmp_path / "net.onnx").touch()

    def load(text):
        (tmp_path / "g.lua").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Graph.from_lua(tmp_path / "g.lua", plugins=[Reader, count])

    return load


def on_line_3(statement):
    return SMALL.replace("stream:infer(net)", statement)


def test_lua_and_python_build_the_same_nodes(load, tmp_path):
    graph = load("""local net = vi.model { file = "x/../net.onnx", size = 640 / 2, labels = "car" }
        local text = vi.model { file = "hf:a/b/c", head = "Reader", names = { [0] = "a", "b" } }
        function graph(stream)
          local found = stream:region { box = { 0, 0.5, 1, 1 } }
            :tiles { columns = 3, whole = true }
            :infer(net, {
              every = 30 / 2,
            })
            :track {}
          found:where { label = { "car", "bus" } }:infer(text, { name = stream.name }):rule "count"
          stream:infer "detr-resnet-50"
          return found:infer "net.onnx"
        end""")

    def in_python(stream):
        net = settings.model(tmp_path / "net.onnx", size=320, labels=["car"])
        text = settings.model("hf:a/b/c", head=Reader, names=["a", "b"])
        tiles = stream.region(box=[0, 0.5, 1, 1]).tiles(columns=3, whole=True)
        found = tiles.infer(net, every=15).track()
        found.where(label=["car", "bus"]).infer(text, name=stream.name).rule(count)
        stream.infer("detr-resnet-50")
        found.infer(tmp_path / "net.onnx")

    nodes = nodes_for(graph, "entrée")
    assert nodes == nodes_for(Graph(in_python), "entrée")
    lines = [4, 5, 6, 9, 10, 10, 10, 11, 12]
    assert [node.origin for node in nodes] == [f"g.lua:{line}" for line in lines]


def test_sources_share_no_state_and_get_the_same_order(load):
    graph = load("""calls = 0
        function graph(stream)
          calls = calls + 1
          for name in pairs { a = 1, bb = 1, ccc = 1, d = 1, ee = 1, f = 1 } do
            stream:infer("net.onnx", { name = name .. math.random(1000), every = calls })
          end
        end""")
    assert len({nodes_for(graph, name) for name in ("a", "b", "c", "\udcff")}) == 1


def test_the_script_is_read_once_and_its_paths_are_its_own(load, tmp_path, monkeypatch):
    load(SMALL)
    monkeypatch.chdir(tmp_path)
    graph = Graph.from_lua("g.lua")
    monkeypatch.chdir(tmp_path.parent)
    (tmp_path / "g.lua").unlink()
    assert nodes_for(graph, "a")[0].model.file == str(tmp_path / "net.onnx")


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("stream:infer(net, { evry = 2 })", "infer: unknown option 'evry'; did you mean 'every'"),
        ("return stream:infer(net, { evry = 2 })", "did you mean 'every'"),
        ("stream:infer(net, { evry = 2 }) error 'later'", "did you mean 'every'"),
        ("stream:infer(net, { every = 1.5 })", "every cannot be 1.5"),
        ("stream:infer(net, { every = 0 / 0 })", "every cannot be"),
        ("stream:infer(net, { every = print })", "every cannot be a function"),
        ("stream:infer(net, { every = stream })", "every cannot be"),
        ("stream:infer(net, { keep = vote })", 'if it is text, write "vote"'),
        ("stream:infer(net, { model = net })", "only options in the table"),
        ("stream:infer(net, 2)", "expected a table"),
        ("stream:infer(net, {}, {})", "got 3 arguments"),
        ("stream:infer(nett)", "unknown name 'nett'; did you mean 'net'"),
        ("stream:infer()", "expected a model from vi.model, got nil"),
        ("stream:infer { file = 'net.onnx' }", "expected a model from vi.model, got a table"),
        ("stream:infer(stream)", "got a stream"),
        ("stream:where { 'car' }", "'car' needs a name"),
        ("stream:publish { 'https://host/key' }", "'https://***' needs a name"),
        ("stream:publish { url = 'a' 'https://host/key' }", "near ''https://***'"),
        ("stream:publish { headers = { A = 'a' 'key' } }", "expected near a string"),
        ("stream:infer(net):trak()", "unknown verb 'trak'; did you mean 'track'"),
        ("print(stream.nmae)", "did you mean 'name'"),
        ("stream.infer(net)", "write :infer with a colon"),
        ("return stream.track()", "write :track with a colon"),
        ("net:infer()", "pass it to stream:infer"),
        ("net.confidence = 0.5", "cannot set confidence"),
        ("vi.modle {}", "did you mean 'vi.model'"),
        ("vi:model {}", "write vi.model with a dot"),
        ("vi.model {}", "file must name the model"),
        ("vi.model { fiel = 'net.onnx' }", "did you mean 'file'"),
        ("return vi.model { file = 'nett.onnx' }", "nett.onnx; did you mean 'net.onnx'"),
        ("vi.model { file = ('x'):rep(5000) }", "too long"),
        ("vi.model { file = 'a\\0/b' }", "null"),
        ("vi.model { file = 'net.onnx', confidence = 'x' }", "vi.model: confidence cannot be 'x'"),
        ("vi.model { file = 'net.onnx', head = 'Raeder' }", "from plugins: Reader"),
        ("stream:rule 'cuont'", "did you mean 'count'"),
        ("stream:rule(1)", "expected a function or its name, got a number"),
        ("local t = {} t.label = t stream:where(t)", "a table contains itself"),
        ("local t = {} for _ = 1, 99 do t = { t } end stream:where(t)", "nested"),
        ("stream:where { [true] = 1 }", "keys must be"),
        ("stream:where { label = '\\xff' }", "not valid UTF-8"),
        ("stream.name:mach 'a'", "did you mean 'match'"),
        ("local x = 1 + {}", "attempt to perform arithmetic"),
        ("local x = = 1", "unexpected symbol"),
        ("print(\u201ca\u201d)", "LEFT DOUBLE QUOTATION MARK"),
        ("error { 1 }", "a table and no message"),
        ("error('a\\xff', 0)", "a?"),
        ("os.exit()", "os is not available"),
        ("require 'x'", "require is not available"),
        ("while true do end", "endless loop"),
        ("local function f() return f() end f()", "endless loop"),
        ("table.sort({ 1, 2 }, function() while true do end end)", "endless loop"),
        ("local s = ('x'):rep(1 << 19) while true do s:upper() end", "endless loop"),
        ("local s = ('x'):rep(1 << 30)", "64 MiB"),
    ],
)
def test_a_mistake_gives_its_line_and_cause(load, monkeypatch, statement, cause):
    if cause == "endless loop":
        monkeypatch.setattr(lua_script, "BUILD_SECONDS", 0.05)
    with pytest.raises(SettingsError, match=r"^g\.lua:3: ") as caught:
        nodes_for(load(on_line_3(statement)), "a")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    "statement",
    [
        "local function f() return 1 + f() end f()",
        "while true do stream:infer(net) end",
        "local t = {} while true do t[#t + 1] = ('x'):rep(999) .. #t stream:track() end",
        "local s, t = ('x'):rep(1 << 20), {} for i = 1, 1e5 do t[i] = s end stream:where(t)",
    ],
)
def test_runaway_scripts_are_stopped(load, statement):
    with pytest.raises(SettingsError, match=r"^g\.lua:3: "):
        nodes_for(load(on_line_3(statement)), "a")


def test_nothing_outside_lua_is_in_reach(load):
    names = "os io require load loadfile dofile debug package python _G pcall xpcall coroutine "
    names += "setmetatable getmetatable string.dump ('').dump table.move"
    load("".join(f"assert({name} == nil)\n" for name in names.split()) + SMALL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "g.lua:1: the script must define `function graph"),
        ("\nlocal function graph(stream) end", "g.lua:2: the script must define"),
        ("\ngraph = 1", "g.lua:2: the script must define"),
        (SMALL + "vi.model { file = 'unused.onnx' }", "g.lua:5: vi.model: no such file"),
        (("\n" + SMALL).encode("cp1252"), "g.lua:2: not UTF-8"),
        (SMALL.encode("utf-16"), "g.lua:1: this is UTF-16"),
        ("\x1bLua", "g.lua:1: attempt to load a binary chunk"),
        (b" " * 2**20 + b"\n", "over 1 MiB"),
    ],
    ids=range(8),
)
def test_some_mistakes_show_before_any_source(load, text, message):
    with pytest.raises(SettingsError, match=message):
        load(text)


def test_a_script_of_the_largest_size(load):
    functions = "".join(f"f{n} = function() return {n}.5 end\n" for n in range(20_000))
    assert nodes_for(load((functions + SMALL).encode().ljust(2**20)), "a")


def test_a_missing_script(tmp_path):
    with pytest.raises(SettingsError, match=r"cannot read the script .*none\.lua"):
        Graph.from_lua(tmp_path / "none.lua")


def test_a_script_saved_on_windows(load):
    (node,) = nodes_for(load(SMALL.replace("\n", "\r\n").encode("utf-8-sig")), "a")
    assert node.origin == "g.lua:3"


def test_print_goes_to_the_log(load, caplog, capfd):
    with caplog.at_level(logging.INFO, "videoinfer"):
        nodes_for(load(on_line_3("print(stream.name, 1, nil) stream:infer(net)")), "gate")
    assert caplog.messages == ["g.lua:3: gate\t1\tnil"]
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.lua")), ids=lambda path: path.name)
def test_the_shipped_graphs_build(load, tmp_path, config):
    (tmp_path / "models").mkdir()
    for word in config.read_text().split('"'):
        if word.startswith("models/"):
            (tmp_path / word).touch()
    (tmp_path / config.name).write_bytes(config.read_bytes())
    graph = Graph.from_lua(tmp_path / config.name, plugins=CONFIGS.glob(f"{config.stem}.py"))
    assert nodes_for(graph, "gate/a.mp4") and nodes_for(graph, "yard.mp4")
