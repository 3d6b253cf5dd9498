"""The exact-state scan as matrix products over chunks (SSD): the benchmark's yardstick.

It never forms the state after each token, so it cannot round it and serves `fp32` only.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def scan(u: Tensor, decay: Tensor, B: Tensor, C: Tensor, chunk: int = 64) -> tuple[Tensor, Tensor]:
    """From a zero state: y [batch, T, H, P] and the final state [batch, H, P, N]."""
    batch, T, H, P = u.shape
    G, N = B.shape[2:]
    J = H // G

    def chunks(x: Tensor) -> Tensor:  # [batch, T, G, ...] -> [chunks, batch, G, L, the rest]
        x = F.pad(x.reshape(batch, T, G, -1), (0, 0, 0, 0, 0, -T % chunk))
        return x.unflatten(1, (-1, chunk)).permute(1, 0, 3, 2, 4)

    logs = chunks(decay.clamp_min(torch.finfo(decay.dtype).tiny).log()).cumsum(3)
    causal = torch.ones(chunk, chunk, device=u.device).tril()
    state = u.new_zeros(batch, G, N, J, P)
    outputs = []
    for u_, log, B_, C_ in zip(chunks(u).unflatten(-1, (J, P)), logs, chunks(B), chunks(C), strict=True):
        by_head = log.transpose(2, 3).contiguous()  # [batch, G, J, L]
        between = (by_head[..., :, None] - by_head[..., None, :]).clamp(-80, 0).exp()
        within = (between * (C_ @ B_.mT * causal)[:, :, None]) @ u_.transpose(2, 3)
        before = (C_ @ state.flatten(3)).unflatten(-1, (J, P)) * log.exp()[..., None]
        outputs.append((before + within.transpose(2, 3)).transpose(1, 2))
        written = B_.mT @ (u_ * (log[:, :, -1:] - log).exp()[..., None]).flatten(3)
        state = state * log[:, :, -1:, :, None].exp() + written.unflatten(-1, (J, P))
    y = torch.cat(outputs, dim=1)[:, :T].reshape(batch, T, H, P)
    return y, state.permute(0, 1, 3, 4, 2).reshape(batch, H, P, N)
