"""How progress travels from a pipeline to a command's display: in the log, as workers' does."""

import logging

# Below INFO, since a record comes several times a second and replaces the one before.
PROGRESS = logging.INFO - 5
