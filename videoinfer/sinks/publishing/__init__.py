"""Sending records to MQTT and Kafka brokers. docs/publishing.md describes the behaviour."""

from .publisher import Publisher, Publishers

__all__ = ["Publisher", "Publishers"]
