"""The program of a `CompilerProcess`. Like the scripts that it runs, it imports nothing of ours."""

import ctypes
import json
import runpy
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def main(script: str, folder: str, arguments: str, *search_path: str) -> None:
    if sys.platform == "linux":
        # Otherwise it would go on for minutes after a job had been killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # Ctrl-C is the parent's to handle, which would take our end for a fault of the model.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.path[:] = search_path
    runpy.run_path(script)["main"](Path(folder), **json.loads(arguments))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        # On one line, the last, which is what the user is shown.
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
