"""A source's name in a topic, where it must stay text."""

from __future__ import annotations

import re
from functools import lru_cache
from urllib.parse import quote

from .options import KAFKA_TOPIC_LENGTH, NOT_IN_KAFKA_TOPICS, NOT_IN_MQTT_TOPICS, SOURCE


@lru_cache(maxsize=4096)
def mqtt_topic(pattern: str, source: str) -> str:
    """Percent-encodes what has a meaning or is forbidden. A name's folders become levels."""
    name = re.sub(rf"[{NOT_IN_MQTT_TOPICS}%]|^\$", _escape, source)
    return pattern.replace(SOURCE, name)


def _escape(match: re.Match[str]) -> str:
    return quote(match[0], errors="surrogatepass")


@lru_cache(maxsize=4096)
def kafka_topic(pattern: str, source: str) -> str:
    """Two names may share a topic this way, but each message's key still has the exact one."""
    if SOURCE not in pattern:
        return pattern
    room = (KAFKA_TOPIC_LENGTH - len(pattern.replace(SOURCE, ""))) // pattern.count(SOURCE)
    name = re.sub(f"[{NOT_IN_KAFKA_TOPICS}]", "_", source)[-room:]
    if pattern.startswith(SOURCE):
        # Kafka's own topics start with _, and it forbids . and .. as names.
        name = re.sub(r"^[._]", "-", name)
    return pattern.replace(SOURCE, name)
