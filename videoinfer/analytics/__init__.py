"""The tracker, lines, zones and the motion gate."""
