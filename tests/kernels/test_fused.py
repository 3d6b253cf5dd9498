"""The CPU kernels that stand in for several of torch's operations, each against those operations."""

import math
import platform
import random

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from recall.kernels.cpu import converting
from recall.kernels.cpu.launch import aligned_zeros
from recall.kernels.linear import distillation
from recall.kernels.mamba2 import cpu_inputs
from recall.state.formats import StateFormat
from recall.state.noise import draw
from recall.state.packing import encode
from tests.kernels.test_token_operations import assert_agree, leaves


@pytest.mark.parametrize("limits", [(0, math.inf), (0.3, 1.2)])
@pytest.mark.parametrize("sizes", [(3, 16, 1, 8), (20, 32, 2, 16)])
def test_the_inputs_of_a_scan_match_torch(threads, sizes, limits):
    H, P, G, N = sizes
    xBC, dt, bias, log, D = inputs = leaves((2, 9, H * P + 2 * G * N), (2, 9, H), (H,), (H,), (H,))
    order = torch.randperm(G * N, generator=torch.Generator().manual_seed(0))
    found = cpu_inputs.scan_inputs(xBC, dt, (bias, -log.exp(), D, torch.tensor(limits), order), sizes)
    x, B, C = xBC.split([H * P, G * N, G * N], dim=2)
    x, step = x.unflatten(2, (H, P)), F.softplus(dt + bias).clamp(*limits)
    expected = (step[..., None] * x, (step * -log.exp()).exp(), B[..., order], C[..., order], D[:, None] * x)
    assert_agree(*(torch.cat([part.flatten(2) for part in parts], dim=2) for parts in (found, expected)), inputs)


@pytest.mark.parametrize("vocabulary", [16, 2000])
@pytest.mark.parametrize("spread", [1, 60])
def test_the_losses_of_distillation_match_torch(threads, vocabulary, spread):
    student, teacher = leaves((7, vocabulary), (7, vocabulary))
    given = (student * spread, teacher.detach() * spread, torch.arange(7) * 2)
    exact = distillation.reference(student.double() * spread, given[1].double(), given[2])
    assert_agree(torch.stack(distillation.losses(*given)), torch.stack(exact).float(), [student])


def test_a_student_that_equals_its_teacher_has_no_divergence_and_no_gradient():
    (logits,) = leaves((5, 640))
    _, kl = distillation.losses(logits, logits.detach(), torch.zeros(5, dtype=torch.long))
    assert kl == 0
    assert not torch.autograd.grad(kl, logits)[0].any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_a_logit_that_is_not_finite_shows_in_the_divergence(side, value):
    both = [x.detach() for x in leaves((3, 64), (3, 64))]
    both[side][1, 20] = value
    assert not distillation.losses(*both, torch.zeros(3, dtype=torch.long))[1].isfinite()


def test_a_target_outside_the_vocabulary_is_refused():
    with pytest.raises(RuntimeError, match="out of bounds"):
        distillation.losses(torch.zeros(1, 16), torch.zeros(1, 16), torch.tensor([16]))


def random_formats():
    chosen = random.Random(0)
    for options in ({}, {"refit": True}, {"stored_scale": True}, {"rounding": "stochastic"}):
        yield StateFormat(int8=5, int4=chosen.randint(1, 15), dropped=3, **options)
    for dense in ("fp32", "fp16", "bf16"):
        yield StateFormat(dense=dense)
    for _ in range(20):
        widths = [sorted(chosen.sample([2, 3, 4, 5, 6, 8, 16], chosen.randint(0, 3)), reverse=True) for _ in range(3)]
        yield StateFormat(heads=tuple(tuple((chosen.randint(1, 8), x) for x in head) for head in widths), size=24)


def test_the_kernel_rounds_and_reads_a_state_as_torch_does(threads):
    generator = torch.Generator().manual_seed(0)
    for format in random_formats():
        N = format.size or format.int8 + format.int4 + format.dropped or 24
        values = torch.randn(2, 3, N, 32, generator=generator) * torch.logspace(-9, 3, 32)
        noise = draw(format, torch.tensor([3, 8]), 1, 3, 32) if format.noisy else None
        expected = encode(values.transpose(2, 3), format, noise and noise.at(0))
        codes, floats = converting.encoded(values, expected, noise)
        assert torch.equal(codes, expected.codes), format
        assert torch.equal(floats, expected.floats), format
        assert torch.equal(converting.last_rounded(expected), expected.last_rounded()), format


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize(("allocate", "aligned"), [(aligned_zeros, True), (np.zeros, False)])
def test_a_kernel_that_takes_aligned_room_aligns_its_stack(allocate, aligned):
    kernel = numba.njit(lambda size: allocate(size))
    kernel(16)
    assert ("$-64, %rsp" in kernel.inspect_asm(kernel.signatures[0])) == aligned
