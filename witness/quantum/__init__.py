"""The Pauli convention, random states, and the PPT check."""
