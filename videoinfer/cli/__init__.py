"""The `videoinfer` command."""

import io
import sys

import typer

from . import build, check, doctor, report, run, serve, verify

app = typer.Typer(
    help="Run vision models over many videos.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run.run)
app.command("serve")(serve.serve)
app.command("report")(report.report)
app.command("check")(check.check)
app.command("verify")(verify.verify)
app.command("build")(build.build)
app.command("doctor")(doctor.doctor)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As stderr does, so that a name which the terminal cannot show ends no command.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="videoinfer")
