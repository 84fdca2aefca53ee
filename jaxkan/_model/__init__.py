"""What a KAN is: its splines, its frozen tree of arrays, and its Flax modules."""
