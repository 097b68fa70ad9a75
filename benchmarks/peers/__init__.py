"""What videoinfer is compared with: the decoders alone, other libraries and plain loops."""
