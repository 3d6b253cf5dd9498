"""The jobs that train nothing, the registry of all jobs, and how one is started."""
