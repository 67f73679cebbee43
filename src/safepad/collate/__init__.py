"""From rows to a batch."""
