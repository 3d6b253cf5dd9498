"""Training a base from scratch."""
