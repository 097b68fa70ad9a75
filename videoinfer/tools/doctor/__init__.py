"""Finds out which devices, decoders, encoders and engines work here, by trying each."""
