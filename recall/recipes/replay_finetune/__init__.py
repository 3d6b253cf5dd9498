"""Teaching a task to all weights without forgetting the language."""
