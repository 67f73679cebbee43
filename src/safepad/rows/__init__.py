"""Rows of token ids and the facts about them, computed with NumPy alone."""
