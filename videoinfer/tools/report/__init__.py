"""One self-contained HTML page about an output folder."""

from .page import Report

__all__ = ["Report"]
