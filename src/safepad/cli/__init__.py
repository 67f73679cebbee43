"""The `safepad` command."""
