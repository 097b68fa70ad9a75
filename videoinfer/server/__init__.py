"""`videoinfer serve`: a pipeline of live sources behind an HTTP API and a web page.

Note [The pipeline comes first]: the main thread consumes results, and the web server has a thread
of its own. All that the consumer does for clients is append to bounded queues, which they poll.
Whatever blocks, or takes more than a moment, runs on a small pool and not on the event loop.
"""
