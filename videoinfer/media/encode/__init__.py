"""Encoding NV12 frames into files and streams."""
