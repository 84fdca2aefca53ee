"""How it is minimised: one file a solver, each with the `init` and `step` of `solver.Solver`."""
