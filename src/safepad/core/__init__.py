"""The types that every other part shares: a run, a remedy, a saved model."""
