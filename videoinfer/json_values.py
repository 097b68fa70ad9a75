"""JSON for what answers and events may hold besides plain values: arrays and masks."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from .results import Mask


def _plain(value: Any) -> Any:
    if isinstance(value, Mask):
        return value.to_rle()
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
    if value.dtype in (np.float32, np.float16):
        # Widened as they are, they would print with ten digits of noise.
        return np.round(value.astype(float), 7).tolist()
    return value.tolist()


encoder = msgspec.json.Encoder(enc_hook=_plain)
