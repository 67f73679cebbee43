"""What happens inside a Trainer: the callback and its monitor."""
