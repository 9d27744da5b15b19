"""Readers that list each kind of data source as a `Manifest`: directories, label files, arrays and TFDS."""
