"""Moved."""

from .preprocess import RoiTable as RoiTable  # fmt: skip  # SHIM
from .preprocess import join_rows as join_rows  # fmt: skip  # SHIM
from .preprocess import kernel_for as kernel_for  # fmt: skip  # SHIM
from .preprocess import letterbox as letterbox  # fmt: skip  # SHIM
from .preprocess import upload_rows as upload_rows  # fmt: skip  # SHIM
from .preprocess import whole_frame as whole_frame  # fmt: skip  # SHIM
from .preprocess import whole_pixels as whole_pixels  # fmt: skip  # SHIM
