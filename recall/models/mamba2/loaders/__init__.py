"""The three formats that Mamba-2 weights are published in."""
