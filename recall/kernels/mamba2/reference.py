"""The scan, one token at a time in plain torch: the definition that the kernels are held to."""

import torch
from torch import Tensor

from recall.kernels.interface import Scanned
from recall.state.noise import Noise
from recall.state.packing import State, encode


def scan(u: Tensor, decay: Tensor, B: Tensor, C: Tensor, state: State, noise: Noise | None) -> Scanned:
    _, H, _, N = state.shape
    B, C = (x.repeat_interleave(H // x.shape[2], dim=2) for x in (B, C))  # [batch, T, H, N]
    live = torch.arange(N, device=u.device) < state.format.live(N)
    finite = torch.tensor(True, device=u.device)
    carry = state.decode()  # [batch, H, P, N]
    outputs = []
    for t in range(u.shape[1]):
        # Two rounded products and one rounded sum; y is read before the state is rounded.
        h = decay[:, t, :, None, None] * carry + u[:, t, :, :, None] * B[:, t, :, None, :]
        outputs.append((h * C[:, t, :, None, :]).sum(-1))
        state = encode(h, state.format, None if noise is None else noise.at(t))
        finite &= state.floats.isfinite().all()
        carry = state.decode()
        if h.requires_grad:
            # The surrogate: the value is the rounded carry, the derivative is 1 where it is live.
            carry = carry + live * (h - h.detach())
    y = torch.stack(outputs, dim=1)
    return Scanned(y, state, finite & y.isfinite().all())
