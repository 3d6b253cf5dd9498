"""Hashes, bindings and durable writes."""
