"""Sending records to brokers and webhooks. See docs/reference/publishing.md."""

from .pool import Publishers
from .publisher import Publisher

__all__ = ["Publisher", "Publishers"]
