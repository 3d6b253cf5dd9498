"""Metrics, paired statistics, and the measurements of calibration."""
