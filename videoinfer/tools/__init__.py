"""What the commands `report`, `verify` and `doctor` do."""
