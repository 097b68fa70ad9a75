"""The manual agrees with the program. `make docs` checks the links between its pages."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from typer.main import get_command
from typer.testing import CliRunner

import videoinfer as vi
from tests.support.clips import COLOURS, Clip
from tests.support.event_clips import frames_of, place
from tests.support.jobs import records
from tests.support.words import write_model
from videoinfer.cli import app
from videoinfer.graph.ops.index import Index
from videoinfer.models.hub import DEFAULT_INDEX_MODEL

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
COMMANDS = get_command(app).commands


def code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def commands_in(text):
    """The arguments of each `videoinfer` command in a page's shell blocks."""
    lines = "".join(code_blocks(text, "sh")).replace("\\\n", " ").splitlines()
    split = [shlex.split(line, comments=True) for line in lines]
    return [words[1:] for words in split if words[:1] == ["videoinfer"]]


def flags_of(command):
    return {flag: p for p in COMMANDS[command].params for flag in p.opts if flag.startswith("--")}


def documented_flags(command):
    """Each flag's default, from the command's own section and those that start "For `command`"."""
    flags = {}
    for section in (DOCS / "reference/cli.md").read_text().split("\n## ")[1:]:
        title, _, first_line = section.splitlines()[:3]
        if title == command or (first_line.startswith("For ") and f"`{command}`" in first_line):
            flags.update(re.findall(r"^\| `(--[\w-]+)[^`]*` \|([^|]*)\|", section, re.MULTILINE))
    return {flag: default.strip(" `") for flag, default in flags.items()}


@pytest.mark.timeout(600)
def test_the_tutorial_gives_what_it_shows(tmp_path, monkeypatch):
    """With the real default model, since the page shows what that finds."""
    page = (DOCS / "tutorial.md").read_text()
    [script] = code_blocks(page, "lua")
    (tmp_path / "count.lua").write_text(script)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")

    printed = []
    for arguments in commands_in(page):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        printed += [line.split() for line in result.output.splitlines()]

    shown = [line for block in code_blocks(page, "text") for line in block.splitlines()]
    assert shown
    for line in shown:
        assert line.split() in printed
    for path in re.findall(r"`(results/\S+)`", page):
        assert Path(path).is_file()
    event = code_blocks(page, "json")[-1]
    assert "".join(event.split()) in Path("results/counted/coffee.mp4.jsonl").read_text()
    with av.open("results/counted/coffee.mp4.annotated.mp4") as video:
        assert sum(1 for _ in video.decode(video=0)) == 12


def junction_clip(start_seconds, route, departure_seconds, kmh):
    """Six seconds of the guide's junction, in which a car drives along a route, in metres."""
    corners = np.array(route, float)
    along = np.cumsum([0, *np.linalg.norm(np.diff(corners, axis=0), axis=1)])

    class Junction(Clip):
        def shown(self, index):
            rgb = np.full((180, 320, 3), 128, np.uint8)
            driven = (start_seconds + index / 25 - departure_seconds) * kmh / 3.6
            if 0 <= driven <= along[-1]:
                east, north = (np.interp(driven, along, axis) for axis in corners.T)
                # The perspective that the guide's four marks give.
                nearness = 1 / (1 + north / 45)
                x, y = round(320 * (0.5 + (east / 50 - 0.5) * nearness)), 1.5 * nearness - 0.6
                rgb[round(180 * y) - 24 : round(180 * y), x - 16 : x + 16] = COLOURS["rectangle"]
            return rgb

    return Junction(size=(320, 180), frames=150)


def test_the_traffic_study_gives_what_it_shows(tmp_path, monkeypatch, shapes_model):
    page = (DOCS / "guides/traffic-study.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("junction.lua").write_text(*code_blocks(page, "lua"))
    shutil.copy(shapes_model, "yolov8n.onnx")
    Path("yolov8n.json").write_text(json.dumps({"names": ["car", "truck"]}))
    turning, straight = ([(0, 16), (25, 16), (25, 0)], 5, 30), ([(0, 16), (50, 16)], 0.5, 40)
    scenes = [(0, *turning), (6, *turning), (0, *straight)]
    for path, scene in zip(re.findall(r"^card/\S+", page, re.MULTILINE), scenes, strict=True):
        junction_clip(*scene).write(Path(path))

    for arguments in commands_in(page):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output

    header, *shown = csv.reader(code_blocks(page, "csv")[0].splitlines())
    written = {
        tuple(row[:6]): row for row in csv.reader(Path("counts.csv").read_text().splitlines())
    }
    assert header in written.values() and shown
    for row in shown:
        numbers = [[float(n or -1) for n in own[6:]] for own in (written[tuple(row[:6])], row)]
        assert numbers[0] == pytest.approx(numbers[1], rel=0.03)
    for report in ("trial", "study"):
        content = Path(report, "report.html").read_text()
        assert "data:image/jpeg" in content and ">stop line</text>" in content
    assert "Europe/Berlin, from 2026-06-15 07:59" in content and "in 1 gap" in content


@pytest.mark.usefixtures("patient")
def test_the_guide_to_search_finds_what_it_seeks(tmp_path, monkeypatch, shapes_model, capsys):
    page = (DOCS / "guides/search.md").read_text().replace("a highway", "a grey highway")
    colours = str(write_model(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Index.create.__func__, "__defaults__", (colours,))
    for script in code_blocks(page, "lua"):
        Path(script.split()[1]).write_text(script.replace(DEFAULT_INDEX_MODEL, colours))
    shutil.copy(shapes_model, "yolov8n.onnx")
    Path("yolov8n.json").write_text(json.dumps({"names": ["car", "person"]}))
    shutil.copy(colours, "osnet_x0_25_msmt17.onnx")
    clip = Clip(frames=12)
    clip.write(Path("videos/gate.mp4"))
    for name, box in zip(("car", "person"), clip.boxes(0).values(), strict=True):
        Image.fromarray(clip.shown(0)).crop(box).save(f"{name}.jpg")

    found = []
    for arguments in commands_in(page):
        if arguments[0] == "serve":
            arguments[:2] = "run", "videos", "--pace", "once"
        if is_search := arguments[0] == "search":
            arguments = [word.replace("2026-03", "2020-03") for word in arguments] + ["--json"]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        found += [json.loads(result.stdout.splitlines()[0])] if is_search else []

    assert [hit["label"] for hit in found] == ["car", "car", "car", "person", "scene", "car"]
    for hit in found[1], found[-1]:
        assert place(frames_of(hit["clip"])[0][1], clip) <= hit["frame"]
    exec(*code_blocks(page, "python"))
    assert capsys.readouterr().out.startswith("gate.mp4 ")
    [car] = records(Path("colours/gate.mp4.jsonl"))[-1]["objects"]
    assert car["attributes"]["colour"]["label"] == "a red car"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_has_each_flag_and_its_default(command):
    documented, flags = documented_flags(command), flags_of(command)
    assert documented.keys() == flags.keys()
    for flag, parameter in flags.items():
        if not parameter.required and parameter.default is not None:
            default = "off" if parameter.default is False else str(parameter.default)
            assert documented[flag] == default, flag


def test_the_commands_on_every_page_have_real_flags():
    pages = [ROOT / "README.md", ROOT / "configs/README.md", *DOCS.rglob("*.md")]
    examples = [words for page in pages for words in commands_in(page.read_text())]
    assert examples
    for command, *arguments in examples:
        assert {word for word in arguments if word.startswith("--")} <= flags_of(command).keys()


def test_the_reference_has_each_public_name():
    page = (DOCS / "reference/python.md").read_text()
    assert set(re.findall(r"^::: videoinfer\.(\w+)$", page, re.MULTILINE)) == set(vi.__all__)


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "configs/README.md"])
def test_links_into_the_manual_lead_to_a_page(name):
    page = ROOT / name
    targets = re.findall(r"\]\(((?:\.\./)?docs/[^)#]+)", page.read_text())
    assert targets
    assert [target for target in targets if not (page.parent / target).is_file()] == []
