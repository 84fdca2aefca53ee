"""`python -m witness` is the `witness` command."""

from witness.cli import main

main()
