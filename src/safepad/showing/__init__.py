"""Collated rows, token by token, as people read them."""
