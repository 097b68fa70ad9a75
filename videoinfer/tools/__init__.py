"""What the commands `check`, `report`, `verify` and `doctor` do."""
