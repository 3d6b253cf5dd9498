"""The update rule and the LightningModules built on it."""
