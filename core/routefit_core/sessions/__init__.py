"""Saved conversations in, a `Session` out. `lists` reads lists of messages, and `logs` the logs of coding agents."""
