"""What is worked out from objects alone, without pixels."""
