"""Decoding and encoding video. The only user of PyAV."""
