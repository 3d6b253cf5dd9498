"""The one entry to the recurrence."""

import torch
from torch import Tensor

from recall.errors import InputError, NumericalError
from recall.kernels import cpu, reference
from recall.state.formats import StateFormat
from recall.state.packing import State

_BACKENDS = {"reference": reference.scan, "cpu": cpu.scan}


def scan(
    u: Tensor,
    decay: Tensor,
    B: Tensor,
    C: Tensor,
    format: StateFormat,
    state: State | None = None,
    backend: str = "auto",
) -> tuple[Tensor, State]:
    """Run the Mamba-2 recurrence, rounding the state to `format` after every token.

    u is [batch, T, H, P], decay [batch, T, H], and B and C [batch, T, G, N], already in tier order.
    Returns FP32 y [batch, T, H, P], which leaves out D * x, and a new state; `state` is not changed.
    y is differentiable in u, decay, B and C, with rounding passed straight through.
    `backend` is "cpu" (Numba), "reference" (torch, on any device), or "auto": the first on a CPU.
    """
    shape = _state_shape(u, decay, B, C)
    if state is None:
        state = State.zeros(format, shape, u.device)
    elif (state.format, state.shape) != (format, shape):
        raise InputError(f"the state is {state.format} {state.shape}; these inputs need {format} {shape}")
    if any(x.device != u.device for x in (decay, B, C, state.floats)):
        raise InputError("u, decay, B, C and the state must be on one device")
    if backend == "auto":
        backend = "cpu" if u.is_cpu else "reference"
    if backend not in _BACKENDS:
        raise InputError(f"there is no {backend!r} backend; choose auto, {' or '.join(_BACKENDS)}")
    if backend == "cpu" and not u.is_cpu:
        raise InputError(f"the cpu backend cannot run tensors on {u.device}")
    if u.shape[1] == 0:
        return torch.empty_like(u, dtype=torch.float32), state
    y, state, finite = _BACKENDS[backend](u.float(), decay.float(), B.float(), C.float(), state)
    if not finite:
        raise NumericalError(
            "the scan left the finite range: the state or one of its scales overflowed "
            f"{'FP32' if format.dense == 'fp32' else 'FP16'}, or an input is not finite"
        )
    return y, state


def _state_shape(u: Tensor, decay: Tensor, B: Tensor, C: Tensor) -> tuple[int, int, int, int]:
    if not (
        u.ndim == B.ndim == 4
        and decay.shape == u.shape[:3]
        and B.shape == C.shape
        and B.shape[:2] == u.shape[:2]
        and 0 not in (*u.shape[2:], *B.shape[2:])
        and u.shape[2] % B.shape[2] == 0
    ):
        raise InputError(
            "expected u [batch, T, H, P], decay [batch, T, H], and B and C [batch, T, G, N] with G "
            f"dividing H; got {', '.join(str(list(x.shape)) for x in (u, decay, B, C))}"
        )
    return u.shape[0], u.shape[2], u.shape[3], B.shape[3]
