"""One module per suite, found by its name.

A suite has a docstring, whose first line is its help, `run(args) -> Report`, and optionally
`add_arguments(parser)`. `args.out` is the results folder. Heavy imports belong inside functions, because
`--help` imports every suite.
"""
