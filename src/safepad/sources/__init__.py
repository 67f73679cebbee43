"""Making a `Run` from a trainer, from files or from a saved model."""
