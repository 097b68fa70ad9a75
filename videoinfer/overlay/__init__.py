"""Draws results on pictures, as NV12 for an encoder. See docs/overlay.md."""
