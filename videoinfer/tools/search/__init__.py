"""What `videoinfer search` makes of its hits: a page, and clips."""
