"""Verdicts on measured data, by semidefinite programs."""
