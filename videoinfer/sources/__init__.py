"""What there is to read: sources, their names, folders and lists."""
