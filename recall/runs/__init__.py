"""What jobs share: the run folder, running a stage, calibrating, scoring arms and the memory estimate."""
