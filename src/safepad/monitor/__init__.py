"""Metrics during training. Nothing here knows the Trainer."""
