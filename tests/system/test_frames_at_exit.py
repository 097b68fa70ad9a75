"""A program ends cleanly while the generator of its frames is busy in OpenCV."""

import subprocess
import sys

PROGRAM = """
import threading
import cv2, numpy as np
import videoinfer as vi
from videoinfer.media import arrays
from videoinfer.runtime import core

core._JOIN_SECONDS, arrays._EXIT_SECONDS = 0, 60
is_busy = threading.Event()

def frames():
    yield (image := np.zeros((240, 320, 3), np.uint8))
    try:
        is_busy.set()
        while True:
            cv2.medianBlur(image, 5)
    finally:
        print("released")

results = vi.run(frames(), model=None, images=True, device="cpu")
next(results)
is_busy.wait()
"""


def test_a_generator_that_never_yields_again():
    ended = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (0, b"released\n"), ended.stderr
