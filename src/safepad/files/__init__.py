"""The data files that `check` reads, and the runs that it builds from them."""
