"""Perform what the core's machines say, sync or async."""
