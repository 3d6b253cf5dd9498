"""Metrics, paired statistics and reports."""
