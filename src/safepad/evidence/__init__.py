"""Facts about a run: its rows, its batches and its model. Nothing here judges them."""
