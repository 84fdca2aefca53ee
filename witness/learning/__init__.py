"""KAN classifiers of entanglement, and the choice of what to measure."""
