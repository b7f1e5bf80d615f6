"""When to summarise a conversation, and what to keep. `routing.compacting` carries it out."""
