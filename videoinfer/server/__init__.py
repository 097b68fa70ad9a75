"""`videoinfer serve`: pipelines of live sources behind an HTTP API and a web page.

Note [The pipeline comes first]: each shard consumes its results on one thread, and the web server
has another. All that a consumer does for clients is append to bounded queues, which others empty.
Whatever blocks, or takes more than a moment, runs on a small pool and not on the event loop.
"""
