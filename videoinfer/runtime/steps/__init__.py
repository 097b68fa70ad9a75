"""What a graph does to each burst, one node or half a node at a time."""
