"""COCO's compressed run-length text. Importing this loads Numba, so only masks do."""

import numba
import numpy as np
from numpy.typing import NDArray

from .compiling import entry, read_only


def _compress(toggles: NDArray[np.int32], pixel_count: int) -> NDArray[np.uint8]:
    """The ASCII text for a mask that turns on and off at these ascending positions."""
    edges = np.zeros(len(toggles) + 2, np.int64)
    count = 1
    for position in toggles:
        # A run that goes on into the next column has turned off and on at one position.
        if count > 1 and edges[count - 1] == position:
            count -= 1
        else:
            edges[count] = position
            count += 1
    if edges[count - 1] != pixel_count:
        edges[count] = pixel_count
        count += 1

    text = np.empty(7 * count, np.uint8)
    length = 0
    for run in range(count - 1):
        value = edges[run + 1] - edges[run]
        if run > 2:
            value -= edges[run - 1] - edges[run - 2]
        # Five bits a character, low ones first, signed, with a sixth that means "more follow".
        more = True
        while more:
            bits = value & 31
            value >>= 5
            more = value != (-1 if bits & 16 else 0)
            text[length] = 48 + bits + 32 * more
            length += 1
    return text[:length]


compress = entry(_compress, (read_only(np.int32, 1), numba.int64), nogil=False)
