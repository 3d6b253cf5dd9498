"""A pytest plugin, so that it runs before anything imports Triton: without a GPU, its interpreter stands in."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU; without one, the kernels are checked by Triton's interpreter and compiler")
