"""What takes the place of hardware that the test machine lacks."""
