"""Moved."""

from .file_writer import FileWriter as FileWriter  # SHIM
from .file_writer import unfinished_path as unfinished_path  # SHIM

VideoFile = FileWriter  # SHIM
