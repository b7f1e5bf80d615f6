"""Agent identity: which route an agent's step runs on, and references sized for it."""
