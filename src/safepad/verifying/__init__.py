"""Asking a model or a server questions, and telling how each answer ends."""
