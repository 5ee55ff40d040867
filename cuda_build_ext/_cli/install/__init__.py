"""The `install` subcommand."""
