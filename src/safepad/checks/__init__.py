"""Pure functions from evidence to findings, each beside its explanation.

Nothing here imports torch, so that `safepad explain` answers at once.
"""
