"""The run directory, the stored records, and their migrations."""
