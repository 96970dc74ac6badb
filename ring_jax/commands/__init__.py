"""The Python API: one file for each command, named after it."""
