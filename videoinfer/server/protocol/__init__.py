"""The Open Inference Protocol (KServe v2) over HTTP. See docs/reference/protocol.md."""
