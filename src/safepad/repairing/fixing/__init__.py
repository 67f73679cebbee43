"""`safepad fix`: a copy of a saved model in which only the listed things differ."""
