"""Entanglement witnesses as short convex formulas, from a convex KAN and with a proof."""
