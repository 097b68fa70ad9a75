"""Helper processes that run Python: starting one, and saying how it ended."""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from .threads import start_thread

# Libraries make a million lasting objects, which the default would go through again and again.
IMPORTING_GC_THRESHOLD = 200_000
# Not `multiprocessing.Process`, which would run the caller's own script again in the child.
_PROGRAM = f"""\
import gc, os, signal, sys
gc.set_threshold({IMPORTING_GC_THRESHOLD})
signal.signal(signal.SIGINT, signal.SIG_IGN)
from importlib import import_module
from multiprocessing.connection import Connection
module, function, descriptor, *sys.path[:] = sys.argv[1:]
# First, so that its exit handler runs last.
import videoinfer.util.teardown
# A grandchild that kept the connection open would hide this process's death.
os.set_inheritable(int(descriptor), False)
getattr(import_module(module), function)(Connection(int(descriptor)))
"""


def start_helper(
    serve: Callable[[Connection], object], *, output: int | None = None, new_session: bool = False
) -> tuple[subprocess.Popen[bytes], Connection]:
    """Call a module-level function in a new interpreter, with one end of a duplex connection.

    The child has the parent's `sys.path`, and ignores Ctrl-C, which is the parent's to handle.
    Send it secrets through the connection: anyone can read a command line.

    Returns:
        The process, and the parent's end, which raises `EOFError` or `OSError` once it has died.
    """
    ours, theirs = Pipe()
    with theirs:
        arguments = [serve.__module__, serve.__name__, str(theirs.fileno()), *map(str, sys.path)]
        process = start_python(
            ["-c", _PROGRAM, *arguments],
            output=output,
            new_session=new_session,
            pass_fds=[theirs.fileno()],
        )
    return process, ours


def end_with_parent(connection: Connection) -> None:
    """In a helper: exit as soon as the parent's end closes, also in the middle of its work."""

    def watch() -> None:
        # Unlike `connection.poll`, a message does not wake this.
        hangup = select.poll()
        hangup.register(connection, select.POLLHUP)
        hangup.poll()
        os._exit(1)

    start_thread("parent", watch)


def start_python(
    arguments: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    output: int | None = None,
    new_session: bool = False,
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Start this interpreter, with no standard input and no imports from the working directory.

    Args:
        new_session: Keep signals to the parent's process group from reaching the child.
    """
    return subprocess.Popen(
        [sys.executable, "-P", *arguments],
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=new_session,
        pass_fds=pass_fds,
    )


def describe_exit(status: int) -> str:
    """A `Popen.returncode` in words: "exit status 3", or a signal's name such as "Killed"."""
    if status < 0:
        return signal.strsignal(-status) or f"signal {-status}"
    return f"exit status {status}"
