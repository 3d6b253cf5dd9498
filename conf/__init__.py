"""Hydra config groups. Imported as `recall.conf` only."""
