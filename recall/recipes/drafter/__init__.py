"""Distilling a speculative drafter from stored teacher targets."""
