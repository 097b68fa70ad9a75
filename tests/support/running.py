"""Runs a graph to its end."""

import videoinfer as vi


def run_graph(function, source, **options):
    """The results, and the summary."""
    with vi.Pipeline(vi.Graph(function), **{"device": "cpu", **options}) as pipeline:
        pipeline.add_source(source)
        results = list(pipeline)
    return results, pipeline.summary()
