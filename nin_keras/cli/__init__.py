"""The `nin` command: argument parsing and printing."""
