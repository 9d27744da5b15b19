"""General utilities: atomic writes, logging, memory limits and child processes."""
