"""Recall's own GPT, the attention baseline."""
