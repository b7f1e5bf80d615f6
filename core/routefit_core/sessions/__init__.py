"""Saved conversations in, a `Session` out."""
