"""The public functions, one in each module."""
