"""Saved conversations in, a `Session` out. `reading` reads lists of messages, and each tool's log has a module."""
