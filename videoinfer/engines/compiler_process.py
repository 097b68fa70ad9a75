"""Runs a vendor's compiler in a process of its own, and keeps what it makes in the cache."""

import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..devices.gpu import GpuDevice
from ..errors import ModelError, SettingsError
from ..util.cache import cached_file, locked
from ..util.process import describe_exit, start_python

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
# What chooses a process's GPUs. The first that is set counts.
_VISIBLE = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "hip": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
}


@dataclass(frozen=True)
class CompilerProcess:
    """A compiler that takes minutes, can crash, and cannot be interrupted but by killing it.

    Use it outside `Device.activate`, where it would keep a capture waiting, and so every source.

    Attributes:
        library: Its name in messages, and in lower case that of its folder in the cache.
        script: A file with a function `main`, which takes a folder and keyword arguments.
        device: The only GPU that it is shown, since neither library can choose one.
        closing: Setting it ends the compilation, and any wait for another.
    """

    library: str
    script: Path
    device: GpuDevice | None
    closing: threading.Event

    def cached(self, name: str, key: object, make: Callable[[], bytes]) -> Path:
        """As `cached_file`, for a `make` that calls `run`."""
        kind = self.library.lower()

        def make_alone() -> bytes:
            # A compiler times its choices of kernel, which another beside it would upset.
            with locked(f"{kind}-{socket.gethostname()}", self._require_wanted):
                self._require_wanted()
                return make()

        return cached_file(kind, name, key, make_alone, self._require_wanted)

    def run(self, files: Mapping[str, bytes], **arguments: object) -> dict[str, bytes]:
        """Call the script with a folder of these files. Gives the others that it leaves there."""
        with tempfile.TemporaryDirectory(prefix="videoinfer-") as name:
            folder, program = Path(name), Path(__file__).with_name("compiler_main.py")
            for file, content in files.items():
                (folder / file).write_bytes(content)
            with start_python(
                [program, self.script, folder, json.dumps(arguments), *map(str, sys.path)],
                env=self._only_our_gpu(),
                output=subprocess.PIPE,
            ) as process:
                printed, errors = (text.decode(errors="replace") for text in self._wait(process))
            log.debug("%s: %s%s", self.library, printed, errors)
            if process.returncode == 0:
                return {f.name: f.read_bytes() for f in folder.iterdir() if f.name not in files}
        cause = errors.strip().rpartition("\n")[2] or "it gave no reason"
        if process.returncode < 0:
            cause = f"its compiler crashed ({describe_exit(process.returncode)}): {cause}"
        raise ModelError(
            f"{self.library} cannot compile it: {cause.rstrip('.')}. "
            "Try precision fp32, or the torch engine."
        )

    def _require_wanted(self) -> None:
        if self.closing.is_set():
            raise SettingsError(f"the pipeline was closed while {self.library} was compiling")

    def _wait(self, process: subprocess.Popen[bytes]) -> tuple[bytes, bytes]:
        try:
            while True:
                self._require_wanted()
                with suppress(subprocess.TimeoutExpired):
                    return process.communicate(timeout=_POLL_SECONDS)
        finally:
            process.kill()

    def _only_our_gpu(self) -> dict[str, str]:
        if not self.device:
            return {}
        variables, index = _VISIBLE[self.device.platform], self.device.index
        listed = next(filter(None, map(os.environ.get, variables)), None)
        names = listed.split(",") if listed else []
        return {variables[0]: names[index].strip() if index < len(names) else str(index)}
