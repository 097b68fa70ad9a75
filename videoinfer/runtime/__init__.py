"""The pools that move frames from decoders through models to ordered results."""
