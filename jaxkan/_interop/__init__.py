"""Model files, and the formats of pykan and SciPy."""
