"""Changes to a trained model: moving its knots, scoring its parts, and pruning."""
