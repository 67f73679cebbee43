"""Reports and rows, as people read them."""
