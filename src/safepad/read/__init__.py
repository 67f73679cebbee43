"""A run from a trainer or a loader, and what its rows show."""
