"""Formulas as trees: their values, their simplification, and the fitting and rounding of their constants."""
