"""The jobs that train. Each folder holds a job, its LightningModule and settings, and what it alone needs."""
