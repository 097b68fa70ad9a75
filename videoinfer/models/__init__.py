"""All that surrounds a network: finding its file, settings, loading, pre- and postprocessing."""
