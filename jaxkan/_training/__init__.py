"""`fit`: its losses, penalties, data sources and solvers."""
