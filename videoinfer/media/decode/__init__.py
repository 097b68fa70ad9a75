"""Demuxing and decoding, for files and cameras."""
