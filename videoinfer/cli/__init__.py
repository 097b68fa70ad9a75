"""The `videoinfer` command."""

import gc
import io
import sys
from pathlib import PurePath

import typer

from ..util.process import IMPORTING_GC_THRESHOLD
from ..util.teardown import skip_teardown
from . import evaluate, export, run, search, serve, tools

app = typer.Typer(
    help="Run vision models over many videos.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.run)
app.command()(serve.serve)
app.command()(search.search)
app.command("eval")(evaluate.evaluate)
app.command()(export.export)
for command in (tools.counts, tools.report, tools.check, tools.verify, tools.build, tools.doctor):
    app.command()(command)


def _is_the_program() -> bool:
    """Another program that calls `main` has files and an exit status of its own."""
    program = PurePath(getattr(sys.modules["__main__"], "__file__", ""))
    return program.match("videoinfer") or program.match("videoinfer/__main__.py")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As stderr does, so that a name which the terminal cannot show ends no command.
        sys.stdout.reconfigure(errors="backslashreplace")
    if is_pipeline := sys.argv[1:2] in (["run"], ["serve"]) and _is_the_program():
        gc.set_threshold(IMPORTING_GC_THRESHOLD)
        # As for an exception that nothing catches.
        skip_teardown(1)
    try:
        app(prog_name="videoinfer")
    except SystemExit as ending:
        if is_pipeline and isinstance(ending.code, int | None):
            skip_teardown(ending.code or 0)
        raise
