"""State formats, their packed storage, and calibration."""
