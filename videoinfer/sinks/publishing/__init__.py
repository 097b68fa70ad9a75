"""Sending records to MQTT and Kafka brokers. See docs/reference/publishing.md."""

from .publisher import Publisher, Publishers

__all__ = ["Publisher", "Publishers"]
