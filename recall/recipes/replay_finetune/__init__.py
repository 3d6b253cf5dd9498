"""Teaching a task to all weights, or to a LoRA, without forgetting the language."""
