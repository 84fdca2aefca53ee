"""From splines to formulas: fitting single edges, choosing among the fits, and writing the result."""
