"""What the fork server of `tests/processes.py` does once, so that no process forked from it has to.

It imports, and composes jobs that are refused. It computes nothing, so it has no thread that a fork would lose.
"""

import contextlib
import gc
import io
import sys
from unittest import mock

import tensorboard.plugins.hparams.summary_v2  # noqa: F401
import torch._dynamo  # noqa: F401
from numba.core.registry import cpu_target

from recall import cli
from tests import composing

cpu_target.target_context.refresh()  # Numba's tables, which it fills before it loads its first kernel
composing.remember()
for job in ("resurface_more", "calibrate", "audit"):
    with (
        mock.patch.object(sys, "argv", ["run.py", f"+experiment={job}", "seed=-1"]),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        cli.main()
gc.freeze()  # a collection in a forked process would copy every page
