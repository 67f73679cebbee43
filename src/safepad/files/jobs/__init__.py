"""The run that `safepad check` sets up itself, from a saved model, data and TRL's settings."""
