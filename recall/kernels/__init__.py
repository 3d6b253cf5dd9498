"""The scans, one folder for each recurrence, and the other per-token operations. Each has a torch reference."""

import os

# An idle OpenMP thread spins for milliseconds by default, which starves the thread that it waits for whenever the
# cores are shared. This many rounds still bridge the gaps between the kernels of one decoding step. OpenMP reads the
# variable as torch is first imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
