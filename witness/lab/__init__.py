"""Readers for the files that labs keep. Each gives `Measurements` for `witness.certify`."""

from witness.lab._read import from_counts, read_measurements

__all__ = ["from_counts", "read_measurements"]
