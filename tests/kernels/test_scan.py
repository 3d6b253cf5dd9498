import numba
import numpy as np
import pytest
import torch

from recall import RecallError, StateFormat, scan
from recall.errors import NumericalError
from recall.kernels.cpu import lanes, launch
from recall.kernels.cpu.blocks import WHOLE, bounds_of, raised_code
from recall.kernels.cpu.lanes import W
from recall.kernels.mamba2 import chunked
from recall.state.formats import FP32, S16
from tests.helpers import relative_error
from tests.kernels.cases import SQ, inputs, random_case, require_agreement, same_bits, with_gradients

BACKENDS = ["cpu", "reference"]


CASES = [random_case(seed) for seed in range(40)] + [
    (inputs(1, 40, 8, P, G, N), StateFormat(N // 8, N // 2, 3 * N // 8))
    for P, N, G in ((32, 64, 1), (64, 128, 2), (128, 256, 8))
]


@pytest.mark.parametrize(("given", "format"), CASES)
def test_kernel_matches_reference_from_a_running_state(given, format):
    require_agreement(given, format, "cpu")


@pytest.mark.parametrize("format", [SQ, S16, FP32, StateFormat(0, 127, 1)])
def test_every_split_gives_the_same_bits(format):
    given = inputs(2, 64, 2, 16, 1, 128)
    y, state = scan(*given, format)
    for cuts in [[cut] for cut in range(65)] + [list(range(1, 64))]:
        carried, pieces = None, []
        for piece in zip(*(x.tensor_split(cuts, dim=1) for x in given), strict=True):
            part, carried = scan(*piece, format, carried)
            pieces.append(part)
        assert torch.equal(torch.cat(pieces, dim=1), y)
        assert same_bits(carried, state)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_worked_example(backend):
    """The read is before rounding, a dropped coordinate passes this token only, and 3.5 rounds to 4."""
    B = torch.tensor([[7.0, 3.5, 0.5 - 2.0**-25, 100], [0, 0, 0, 0]])[None, :, None]
    u, decay = torch.ones(1, 2, 1, 1), torch.full((1, 2, 1), 0.5)
    y, state = scan(u, decay, B, torch.ones_like(B), StateFormat(0, 3, 1), backend=backend)
    assert y.flatten().tolist() == pytest.approx([111, 5.5])
    assert state.decode().flatten().tolist() == [3.5, 2, 0, 0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_surrogate_uses_the_rounded_carry_and_stops_at_dropped_coordinates(backend):
    B = torch.tensor([[7.0, 3.5, 100], [0, 0, 0]])[None, :, None].requires_grad_()
    decay = torch.full((1, 2, 1), 0.5, requires_grad=True)
    y, _ = scan(torch.ones(1, 2, 1, 1), decay, B, torch.ones_like(B), StateFormat(0, 2, 1), backend=backend)
    y[0, 1].sum().backward()
    assert decay.grad.flatten().tolist() == [0, 11]
    assert B.grad.flatten().tolist() == [0.5, 0.5, 0, 1, 1, 1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_heads_take_their_group_in_blocks_not_tiles(backend):
    B = torch.tensor([2.0, 5.0]).view(1, 1, 2, 1)
    y, _ = scan(torch.ones(1, 1, 4, 1), torch.ones(1, 1, 4), B, B + 1, FP32, backend=backend)
    assert y.flatten().tolist() == [6, 6, 30, 30]


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e-7, 1e3])
def test_extreme_magnitudes_agree(scale):
    u, *rest = inputs(1, 20, 2, 16, 1, 128)
    assert same_bits(*(scan(u * scale, *rest, SQ, backend=backend)[1] for backend in BACKENDS))


def test_threads_change_no_bit():
    before, results = torch.get_num_threads(), []
    for count in (1, 2):
        torch.set_num_threads(count)
        results.append(with_gradients(inputs(1, 70, 16, 16, 1, 128), SQ)[1])
        assert torch.get_num_threads() == count
    torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


def test_the_given_state_is_not_changed():
    given = inputs(1, 5, 2, 16, 1, 128)
    state = scan(*given, SQ)[1]
    before = state.decode()
    scan(*given, SQ, state)
    assert torch.equal(state.decode(), before)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", [SQ, S16])
@pytest.mark.parametrize(("token", "value"), [(0, 1e7), (4, 1e7), (2, float("nan"))])
def test_overflow_is_an_error(backend, format, token, value):
    u, *rest = inputs(1, 5, 2, 16, 1, 128)
    u[0, token, 1, 3] = value
    with pytest.raises(NumericalError, match="overflowed FP16"):
        scan(u, *rest, format, backend=backend)


def test_refusals():
    u, decay, B, C = inputs(1, 5, 4, 16, 2, 128)
    for arguments, message in (
        ((u, decay[:, :4], B, C, SQ), "expected u"),
        ((u[:, :, :3], decay[:, :, :3], B, C, SQ), "G dividing H"),
        ((u, decay, B, C, StateFormat(1, 2, 3)), "sum to 6"),
        ((u, decay, B, C, SQ, scan(u, decay, B, C, S16)[1]), "the state is"),
        ((u, decay, B, C, SQ, None, "metal"), "no 'metal' backend"),
    ):
        with pytest.raises(RecallError, match=message):
            scan(*arguments)


def test_the_chunked_scan_is_exact_and_does_not_leak_the_future():
    given = inputs(2, 9, 4, 3, 2, 5)
    y, state = chunked.scan(*given, chunk=4)
    expected, carried = scan(*given, FP32)
    assert relative_error(y, expected) < 1e-5
    assert relative_error(state, carried.decode()) < 1e-5
    for x in given:
        x[:, 6] *= 0.5
    changed = chunked.scan(*given, chunk=4)[0]
    assert torch.equal(changed[:, :6], y[:, :6])
    assert not torch.equal(changed[:, 6], y[:, 6])


def test_an_x86_without_fp16_instructions_gets_an_error_not_an_abort(monkeypatch):
    monkeypatch.setattr(launch.numba.config, "CPU_FEATURES", "+sse2,-f16c")
    monkeypatch.setattr(launch.llvm, "get_process_triple", lambda: "x86_64-unknown-linux-gnu")
    launch.require_fp16_instructions.cache_clear()
    with pytest.raises(RecallError, match="need F16C"):
        scan(*inputs(1, 2, 2, 16, 1, 128), SQ)


@numba.njit
def _differing_codes(steps, halves):
    """Of the 15 floats around each step times each half, how many the two ways of rounding disagree on."""
    values, differing = np.zeros(W, np.float32), 0.0
    for at in range(0, len(steps), W):
        step = lanes.load(steps, at)
        for half in halves:
            for offset in range(-7, 8):
                lanes.store(values, 0, step * lanes.splat(half))
                values.view(np.int32)[:] += offset
                found = raised_code(lanes.load(values, 0), bounds_of(step)) - lanes.splat(WHOLE)
                gap = found - lanes.round_half_away(lanes.load(values, 0) / step)
                differing += lanes.total(lanes.absolute(gap)) != 0
    return differing


@pytest.mark.slow
def test_rounding_without_a_division_is_exact_at_every_tie():
    mantissas = np.concatenate([np.random.default_rng(0).integers(0, 2**23, 2**14), np.arange(-64, 64) % 2**23])
    for exponent in (107, 127, 141):
        steps = (mantissas + (exponent << 23)).astype(np.int32).view(np.float32)
        assert _differing_codes(steps, np.arange(-127, 127) + 0.5) == 0
