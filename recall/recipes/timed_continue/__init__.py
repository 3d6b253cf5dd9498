"""Training a parent on until a deadline."""
