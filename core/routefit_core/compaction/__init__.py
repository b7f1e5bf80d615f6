"""When to summarise a conversation, and the view that a route then gets. `routing.summarising` carries it out."""
