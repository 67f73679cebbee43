"""The public functions, and the work behind the commands."""
