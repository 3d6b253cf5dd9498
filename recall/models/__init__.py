"""Mamba-2, its cache and adapter, and the files they are stored in."""
