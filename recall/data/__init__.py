"""Corpora, recall cases, and the streams that turn an index into a batch."""
