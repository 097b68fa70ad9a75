"""What a model needs around its network: settings, preprocessing and an output head."""
