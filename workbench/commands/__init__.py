"""Subcommands. Each module has a docstring for its help, `add_arguments(parser)` and `run(options)`."""
