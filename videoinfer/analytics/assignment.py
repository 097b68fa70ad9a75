"""Optimal assignment by shortest augmenting paths, over a sparse set of allowed pairs.

A box overlaps few tracks, so a search stays within its own cluster however full the frame is.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..util.compiling import inner

Indices = NDArray[np.int64]


@inner
def assign(starts: Indices, columns: Indices, gains: NDArray[np.float64], width: int) -> Indices:
    """Each row's column, or -1, such that the total gain is greatest.

    Row r may take columns[starts[r]:starts[r + 1]], each below `width`, for the gains beside them.
    """
    height = len(starts) - 1
    column_of = np.empty(height, np.int64)
    row_price = np.empty(height, np.float64)
    row_of = np.empty(width, np.int64)
    column_price = np.empty(width, np.float64)
    distance = np.empty(width, np.float64)
    reached_from = np.empty(width, np.int64)
    # The columns that a search has met; the first `settled` have their final distance.
    met = np.empty(width, np.int64)
    is_settled = np.empty(width, np.int64)
    for column in range(width):
        row_of[column] = -1
        column_price[column] = 0.0
        distance[column] = np.inf
        is_settled[column] = 0

    for first in range(height):
        column_of[first] = -1
        row_price[first] = 0.0
        row, length, count, settled, end = first, 0.0, 0, 0, -1
        # A path ends at a free column, or at a row that then goes without one.
        loser, loser_length = first, 0.0
        while end < 0:
            base = length - row_price[row]
            if base < loser_length:
                loser, loser_length = row, base
            for pair in range(starts[row], starts[row + 1]):
                column = columns[pair]
                through = base - gains[pair] - column_price[column]
                if through < distance[column] and not is_settled[column]:
                    if distance[column] == np.inf:
                        met[count] = column
                        count += 1
                    distance[column] = through
                    reached_from[column] = row

            nearest, length, free = -1, loser_length, True
            for place in range(settled, count):
                column = met[place]
                # Ties go to a free column, or identical boxes would take cubic time.
                if distance[column] < length or (distance[column] == length and not free):
                    nearest, length, free = place, distance[column], row_of[column] < 0
            if nearest < 0:
                end = column_of[loser]
                column_of[loser] = -1
                break
            column = met[nearest]
            met[nearest] = met[settled]
            met[settled] = column
            is_settled[column] = 1
            settled += 1
            row = row_of[column]
            if free:
                end = column

        row_price[first] = length
        for place in range(count):
            column = met[place]
            if place < settled and row_of[column] >= 0:
                column_price[column] -= length - distance[column]
                row_price[row_of[column]] += length - distance[column]
            distance[column] = np.inf
            is_settled[column] = 0
        while end >= 0:
            row = reached_from[end]
            row_of[end] = row
            end, column_of[row] = column_of[row], end
    return column_of
