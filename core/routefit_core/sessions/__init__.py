"""Saved conversations in, a `Session` out. `lists` reads lists of messages, and each tool's log has its own reader."""
