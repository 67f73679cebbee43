"""What was measured of a run. Nothing here judges it, and no result changes once it is made."""
