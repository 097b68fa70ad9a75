"""A plugin that makes workers meet, die or stall, as the files beside it say.

It changes no record, so a job that has it can be compared with one in which nothing happens.
"""

import ctypes
import dataclasses
import faulthandler
import os
import resource
import signal
import sys
import time
from pathlib import Path

from tests.support.patience import be_patient
from videoinfer.runtime.pool_sizes import PoolSizes

_HERE = Path(__file__).parent

# In a worker, which no monkeypatch reaches.
if "pytest" not in sys.modules:
    _usual = PoolSizes.for_device
    PoolSizes.for_device = lambda *given: dataclasses.replace(_usual(*given), checkpoint_seconds=0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A busy machine could drop every frame at which a live source was to meet its hazard.
    be_patient(setattr)


def hazard(frame):
    (_HERE / f"pid-{os.getpid()}").touch()
    while (_HERE / "meet").exists() and len(list(_HERE.glob("pid-*"))) < 2:
        time.sleep(0.02)
    name = Path(frame.source).name
    place = f"{name}-{frame.frame}"
    # A live source may drop any given frame, so its place is wherever it has written something.
    if (_HERE / f"kill-{name}-live").exists() and any(_HERE.glob(f"out/{name}.*")):
        place = f"{name}-live"
    if (once := _HERE / f"kill-{place}").exists():
        once.unlink()
        # Time for the checkpoints so far to be stored.
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    if (_HERE / f"crash-{place}").exists():
        faulthandler.disable()
        ctypes.string_at(0)
    if (once := _HERE / f"stall-{place}").exists():
        once.unlink()
        time.sleep(3600)
