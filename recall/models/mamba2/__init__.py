"""Recall's own Mamba-2, and the loaders of the formats that its weights are published in."""
