"""The threads and queues that move frames from decoders through models to sinks."""
