"""Live sources: cameras, and files replayed at their own pace. See docs/reference/live.md."""
