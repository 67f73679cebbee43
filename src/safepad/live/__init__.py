"""What safepad does while a run trains."""
