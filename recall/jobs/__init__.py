"""One file per job, and the parts that jobs share."""
