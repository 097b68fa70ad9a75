"""The manual agrees with the program. `make docs` checks the links between its pages."""

import re
import shlex
from pathlib import Path

import av
import pytest
from typer.main import get_command
from typer.testing import CliRunner

import videoinfer as vi
from videoinfer.cli import app

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
COMMANDS = get_command(app).commands


def code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def commands_in(text):
    """The arguments of each `videoinfer` command in a page's shell blocks."""
    lines = [line for block in code_blocks(text, "sh") for line in block.splitlines()]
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
