"""Saved models, adapters and GGUF files, read with or without their weights."""
