"""The only code that edits a tokenizer, a model, a trainer or a saved folder."""

from safepad.repairing.edits import Change

__all__ = ["Change"]
