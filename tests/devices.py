"""A pytest plugin, so that it runs before anything imports torch or Triton.

Without a GPU, Triton's interpreter stands in. A test gets one thread unless it asks for more: the suite's workers
already fill the cores, and threads that spin while they wait for each other would take time from the other worker.
"""

import gc
import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
gc.disable()  # until the tests are collected: importing makes a million objects, and hardly any garbage

import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop():
    gc.freeze()
    gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report their objects as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU; without one, the kernels are checked by Triton's interpreter and compiler")
