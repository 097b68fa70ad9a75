"""Output heads, which decode a detector's outputs into candidate boxes."""
