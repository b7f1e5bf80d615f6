"""How much context a model gets: the budget, mentions, fitting and the block."""
