"""Guards and recorders of a training stage. Imported as `recall.callbacks` only."""
