"""Runs a device and engine beside the CPU reference, and finds the stage at which they part."""

from .comparison import Report, Stage, verify

__all__ = ["Report", "Stage", "verify"]
