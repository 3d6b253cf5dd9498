"""Choosing what fills the tiers: measuring sensitivity, ranking coordinates, bases, and allotting bytes."""
