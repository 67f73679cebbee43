"""Adding the callback to the trainers of a command that knows nothing of safepad."""
