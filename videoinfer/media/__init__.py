"""Finding and decoding video. The only user of PyAV."""
