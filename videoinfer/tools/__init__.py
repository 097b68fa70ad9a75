"""What the commands other than `run` and `serve` do, and `vi.read`."""
