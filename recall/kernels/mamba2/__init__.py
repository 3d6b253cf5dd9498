"""Mamba-2's recurrence: its reference, its CPU and Triton kernels, and a chunked yardstick."""
