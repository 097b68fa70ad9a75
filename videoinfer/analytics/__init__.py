"""The tracker, lines and zones, speed, the motion gate, and the choice of crops to index."""
