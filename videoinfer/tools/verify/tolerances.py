"""How far two runs may differ and still be said to agree. docs/engines.md lists these figures."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tolerance:
    """
    Attributes:
        score: The difference between two scores, or two shares of the pixels.
        box: A corner's shift, as a share of the box's longer side.
        pixels: The shift that is allowed however small the box, in pixels of the model's input.
        mask: The share of two masks' pixels that only one of them has.
        tensor: The length of the difference between two outputs, as a share of the reference's.
        wrong: The share of objects or answers that may differ outright.
        ties: The share that may be settled the other way, where two choices are all but equal.
        few_ties: How many of those are allowed however few the objects.
    """

    score: float
    box: float
    pixels: float
    mask: float
    tensor: float
    wrong: float
    ties: float
    few_ties: int


# Both sides start from the same numbers.
ROUNDING = Tolerance(0.001, 0.0001, 0.02, 0.01, 0.001, wrong=0, ties=0.01, few_ties=0)
HALF = Tolerance(0.05, 0.02, 2, 0.1, 0.1, wrong=0.1, ties=0.25, few_ties=4)
# One value that rounds the other way moves by a whole step, and the layers after it add to that.
QUANTISED = Tolerance(0.2, 0.08, 6, 0.25, 0.2, wrong=0.2, ties=0.25, few_ties=4)

# In levels of 255: the largest difference, and the largest mean over one input.
PREPROCESSING_LEVELS = 1.0, 0.25
# Decoders of MPEG-1, 2 and 4 need not agree to the bit.
DECODER_LEVELS = 24.0, 1.0
