import math
import random

import numba
import pytest
import torch
import torch.nn.functional as F

from recall.kernels.cpu import activation, lanes
from recall.kernels.linear import ordered, rowwise
from tests.kernels.test_token_operations import assert_agree, leaves


def in_the_stated_order(x, weight):
    """16 running sums along K, then a tree. A product of two FP32 numbers is exact in FP64, as in a fused operation."""
    sums = torch.zeros(len(x), len(weight), 16)
    for a, b in zip(x.double().split(16, dim=1), weight.double().split(16, dim=1), strict=True):
        sums = (a[:, None] * b + sums).float()
    for width in (8, 4, 2, 1):
        sums = sums[..., :width] + sums[..., width:]
    return sums[..., 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_product_has_one_order_whatever_its_shape_threads_and_stored_type(threads, dtype):
    draw, generator = random.Random(0), torch.Generator().manual_seed(0)
    for M, K in [*((M, 16 * draw.randint(1, 6)) for M in range(1, 35)), (70, 4096), (26, 2**16)]:
        N = draw.randint(1, 20 if M % 3 else 5) if K < 4096 else 13
        x = torch.randn(M, K, generator=generator).half().float()  # so that the FP64 sums above round once
        weight = torch.randn(N * K + 1, generator=generator).half().to(dtype)[1:].view(N, K)  # not aligned
        assert torch.equal(ordered.linear(x, weight), in_the_stated_order(x, weight)), (M, N, K)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_packed_product_has_the_same_order(threads, dtype, monkeypatch):
    monkeypatch.setattr(ordered, "product_kernel", lambda *_: ordered.multiply_packed)
    draw, generator = random.Random(0), torch.Generator().manual_seed(0)
    for M in [*range(6, 40), 131]:
        N, K = draw.randint(16, 170), 16 * draw.choice([1, 2, 3, 17, 48, 100])
        x = torch.randn(M, K, generator=generator).half().float()
        weight = torch.randn(N * K + 1, generator=generator).half().to(dtype)[1:].view(N, K)
        assert torch.equal(ordered.linear(x, weight), in_the_stated_order(x, weight)), (M, N, K)


@pytest.mark.parametrize(("rows", "outputs", "wide"), [(3, 20, True), (70, 20, True), (70, 32, True), (70, 32, False)])
def test_a_product_has_torchs_gradients(rows, outputs, wide, monkeypatch):
    monkeypatch.setattr(ordered, "WIDE", wide)
    inputs = leaves((2, rows, 48), (outputs, 48), (outputs,))
    assert_agree(ordered.linear(*inputs), F.linear(*inputs), inputs)
    x, narrow = inputs[0], inputs[1].detach().bfloat16()
    assert_agree(ordered.linear(x, narrow), F.linear(x, narrow.float()), [x])
    monkeypatch.setattr(ordered, "_SLAB", 7 * 48)
    assert_agree(ordered.linear(x, narrow), F.linear(x, narrow.float()), [x])


@pytest.mark.parametrize(("heads", "channels"), [(6, 32), (1, 16), (40, 16)])
def test_the_adapter_matches_torch(heads, channels):
    inputs = leaves((2, 5, heads, channels), (heads, heads), (heads,), (2, 5, 1))
    assert_agree(ordered.adapted(*inputs), rowwise.adapted(*inputs), inputs)


@numba.njit
def _apply(x, function):
    for at in range(0, len(x), lanes.W):
        value = lanes.load(x, at)
        if function == "sigmoid":
            lanes.store(x, at, activation.sigmoid(value))
        else:
            lanes.store(x, at, activation.exp(value) if function == "exp" else activation.softplus(value))


def activated(function, x):
    padded = F.pad(x, (0, -len(x) % lanes.W)).clone()
    _apply(padded.numpy(), function)
    return padded[: len(x)]


@pytest.mark.parametrize(
    ("name", "exact", "high"), [("sigmoid", torch.sigmoid, 79), ("softplus", F.softplus, 200), ("exp", torch.exp, 0)]
)
def test_the_activations_are_right_to_a_few_last_bits(name, exact, high):
    x = torch.linspace(-79, high, 100_003)
    assert (activated(name, x) / exact(x.double()) - 1).abs().max() < 4e-7


def test_the_exponential_keeps_its_ends():
    x = torch.tensor([0.0, -0.0, -80, -1e30, -math.inf, math.nan])
    assert activated("exp", x).nan_to_num(7).tolist() == [1, 1, 0, 0, 0, 7]
    assert activated("softplus", torch.tensor([math.inf, -math.inf, math.nan])).nan_to_num(7, 9).tolist() == [9, 0, 7]
