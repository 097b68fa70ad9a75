"""What the commands `check`, `counts`, `report`, `verify` and `doctor` do."""
