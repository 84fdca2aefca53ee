"""`discover`: a KAN shows the data's structure, and a search over trees turns that into a law."""
