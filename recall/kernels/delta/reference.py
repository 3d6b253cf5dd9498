"""The gated delta rule and KDA, one token at a time in plain torch: the definition that the kernels are held to."""

import torch
import torch.nn.functional as F
from torch import Tensor

from recall.kernels.interface import Inputs, Scanned
from recall.state.noise import Noise
from recall.state.packing import State, encode


def pairwise_sum(terms: Tensor) -> Tensor:
    """The sum over the last axis in the one order that every back end keeps.

    Neighbours are added, then neighbouring sums, and so on. A term without a neighbour waits for the next round.
    """
    while terms.shape[-1] > 1:
        terms = F.pad(terms, (0, terms.shape[-1] % 2))
        terms = terms[..., 0::2] + terms[..., 1::2]
    return terms[..., 0]


def scan(inputs: Inputs, state: State, noise: Noise | None, link: Tensor | None) -> tuple[Scanned, Tensor]:
    """Every product and sum that reaches the state is rounded to FP32 by itself. `recurrence` explains the link."""
    v, decay, beta, *keys = inputs
    (batch, H, P, N), format = state.shape, state.format
    write, erase, query = (x.repeat_interleave(H // x.shape[2], dim=2)[:, :, :, None] for x in keys)
    decay = decay.reshape(batch, -1, H, 1, N if decay.ndim == 4 else 1)
    live, spans = format.live(N), [span for span, _ in format.tiers] if format.tiered else [slice(N)]
    link = v.new_zeros(batch, H, live, P) if link is None else link
    finite = torch.tensor(True, device=v.device)
    outputs = []
    for t in range(v.shape[1]):
        carry = state.decode()  # [batch, H, P, N]
        if link.requires_grad:
            # The surrogate: the value is the rounded carry, the derivative is 1 where it is live.
            carry = carry - F.pad(0 - link.mT, (0, N - live))
        faded = decay[:, t] * carry
        held = sum(pairwise_sum((faded * erase[:, t])[..., span]) for span in spans)
        u = beta[:, t, :, None] * (v[:, t] - held)
        h = faded + u[..., None] * write[:, t]
        outputs.append((h * query[:, t]).sum(-1))  # read before the state is rounded
        state = encode(h, format, None if noise is None else noise.at(t))
        finite &= state.floats.isfinite().all()
        link = (h - h.detach())[..., :live].mT
    y = torch.stack(outputs, dim=1)
    return Scanned(y, state, finite & y.isfinite().all()), link
