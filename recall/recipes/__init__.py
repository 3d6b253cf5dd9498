"""The jobs that train. A folder holds its job, LightningModule, settings, and the data and losses that it alone needs."""
