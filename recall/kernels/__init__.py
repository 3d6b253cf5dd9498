"""The scan and the other per-token operations, each with a torch reference."""
