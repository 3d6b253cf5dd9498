"""The one entry to the recurrence."""

from collections.abc import Sequence
from importlib import import_module

import torch
from torch import Tensor

from recall.errors import InputError, NumericalError
from recall.kernels import cpu, phases, reference
from recall.kernels.launch import untraced
from recall.kernels.reference import Backend, Scanned
from recall.state.formats import StateFormat
from recall.state.packing import PromptEnd, State, new_clock


def scan(
    u: Tensor,
    decay: Tensor,
    B: Tensor,
    C: Tensor,
    format: StateFormat,
    state: State | None = None,
    backend: str = "auto",
    *,
    prompt_end: PromptEnd = None,
) -> tuple[Tensor, State]:
    """Run the Mamba-2 recurrence, rounding the state to `format` after every token.

    u is [batch, T, H, P], decay [batch, T, H], and B and C [batch, T, G, N], already in tier order.
    Returns FP32 y [batch, T, H, P], which leaves out D * x, and a new state; `state` is not changed.
    y is differentiable in u, decay, B and C, with rounding passed straight through.
    `backend` is "cpu" (Numba), "triton", "reference" (torch, on any device), or "auto": the device's own.
    `prompt_end`, for a format with an exact prompt, is that prompt's length; the state remembers it.
    """
    shape = _state_shape(u, decay, B, C)
    if state is None:
        state = State.zeros(format, shape, u.device, new_clock(format, shape[0], u.device, prompt_end))
    elif (state.format, state.shape) != (format, shape):
        raise InputError(f"the state is {state.format} {state.shape}; these inputs need {format} {shape}")
    else:
        state.require_prompt_end(prompt_end)
    if any(x.device != u.device for x in (decay, B, C, state.floats)):
        raise InputError("u, decay, B, C and the state must be on one device")
    y, state, finite = unchecked_scan(u, decay, B, C, state, backend)
    require_finite([finite], format)
    return y, state


@untraced
def unchecked_scan(u: Tensor, decay: Tensor, B: Tensor, C: Tensor, state: State, backend: str = "auto") -> Scanned:
    """For a model, which knows its shapes, and waits for a GPU once for all its layers."""
    kernel = find_backend(backend, u.device)
    if u.numel() == 0:
        return Scanned(torch.empty_like(u, dtype=torch.float32), state, True)
    return phases.run(kernel, (u.float(), decay.float(), B.float(), C.float()), state)


def require_finite(flags: Sequence[bool | Tensor], format: StateFormat) -> None:
    on_device = [flag for flag in flags if isinstance(flag, Tensor)]
    if any(flag is False for flag in flags) or (on_device and not torch.stack(on_device).all()):
        raise NumericalError(
            "the scan left the finite range: the state or one of its scales overflowed "
            f"{'FP32' if format.dense == 'fp32' else 'FP16'}, or an input is not finite"
        )


def device_backend(device: torch.device) -> str:
    return {"cpu": "cpu", "cuda": "triton"}.get(device.type, "reference")


def find_backend(name: str, device: torch.device) -> Backend:
    name = device_backend(device) if name == "auto" else name
    if name == "reference":
        return reference.scan
    if name == "cpu":
        if device.type != "cpu":
            raise InputError(f"the cpu backend cannot run tensors on {device}")
        return cpu.scan
    if name != "triton":
        raise InputError(f"there is no {name!r} backend; choose auto, cpu, triton or reference")
    try:
        return import_module("recall.kernels.gpu").scan
    except ModuleNotFoundError as error:
        raise InputError(f"the triton backend needs the {error.name} package: pip install triton") from error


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
