"""Rows, pages and the reference of findings, as people read them."""
