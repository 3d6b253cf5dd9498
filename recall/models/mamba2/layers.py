"""The layers of Mamba-2. Parameters carry the names of a Hugging Face checkpoint.

Activations have the type of the projections; the convolution, the scan and the norms are FP32. With `own_sums`, the
products are those of `kernels.linear.ordered`: all activations are FP32, and the projections keep their stored type.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from recall.kernels.common.prompts import PromptPass
from recall.kernels.interface import Inputs
from recall.kernels.linear import ordered, rowwise
from recall.kernels.linear.convolution import convolve
from recall.kernels.linear.norm import rms_norm
from recall.kernels.mamba2 import cpu_inputs
from recall.kernels.scan import step_in_place, unchecked_scan
from recall.models.mamba2.cache import LayerCache
from recall.models.mamba2.geometry import Geometry
from recall.models.mamba2.inputs import Limits, scan_inputs, with_skip
from recall.models.mamba2.trace import Mamba2Trace
from recall.models.variant import Variant


class LayerOutput(NamedTuple):
    out: Tensor
    present: LayerCache
    finite: bool | Tensor
    gate_logits: Tensor | None
    trace: Mamba2Trace


def _ending(x: Tensor, last: int | None) -> Tensor:
    return x if last is None or last == x.shape[1] else x[:, -last:]


class Norm(nn.Module):
    def __init__(self, width: int, eps: float, groups: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps
        self.groups = groups

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return rms_norm(x, self.weight, self.eps, gate, self.groups)


class Mixer(nn.Module):
    def __init__(self, geometry: Geometry, index: int, own_sums: bool) -> None:
        super().__init__()
        self.geometry = g = geometry
        self.index = index
        self.own_sums = own_sums
        channels = g.conv_channels
        self.in_proj = nn.Linear(g.d_model, g.inner + channels + g.heads, bias=g.bias)
        self.conv1d = nn.Conv1d(channels, channels, g.conv_width, groups=channels, bias=g.conv_bias)
        self.dt_bias = nn.Parameter(torch.zeros(g.heads))
        self.A_log = nn.Parameter(torch.zeros(g.heads))
        self.D = nn.Parameter(torch.ones(g.heads))
        self.norm = Norm(g.inner, g.eps, g.groups)
        self.out_proj = nn.Linear(g.inner, g.d_model, bias=g.bias)

    def _project(self, v: Tensor, variant: Variant, ops: rowwise.Operations, last: int | None) -> list[Tensor]:
        """z, xBC and dt by one product each, which leaves each contiguous. z is of the `last` tokens."""
        g = self.geometry
        widths = [g.inner, g.conv_channels, g.heads]
        biases = self.in_proj.bias.split(widths) if g.bias else [None] * 3
        each = zip((_ending(v, last), v, v), self.in_proj.weight.split(widths), biases, strict=True)
        parts = [ops.linear(*arguments) for arguments in each]
        if variant.lora is None:
            return parts
        changes = variant.lora(self.index, "in_proj", v).split(widths, dim=-1)
        return [part + change for part, change in zip(parts, changes, strict=True)]

    @property
    def sizes(self) -> cpu_inputs.Sizes:
        g = self.geometry
        return g.heads, g.head_dim, g.groups, g.state_size

    @property
    def _limits(self) -> Limits:
        g = self.geometry
        return g.dt_min, math.inf if g.dt_max is None else g.dt_max

    def _inputs(self, xBC: Tensor, dt: Tensor, variant: Variant) -> tuple[Inputs, Callable[[Tensor], Tensor]]:
        """Returns the tensors of the scan on xBC's device, and what adds D x to its output."""
        g = self.geometry
        home = xBC.device
        x, B, C = xBC.split([g.inner, g.groups * g.state_size, g.groups * g.state_size], dim=-1)
        x = x.unflatten(2, (g.heads, g.head_dim))
        B, C = (part.unflatten(2, (g.groups, g.state_size)) for part in (B, C))
        projected = (x, dt.to(home), B, C, self.dt_bias.to(home), -self.A_log.to(home).exp())
        return scan_inputs(variant, self.index, self._limits, projected), partial(with_skip, D=self.D.to(home), x=x)

    def constants(self, variant: Variant) -> tuple[Tensor, ...]:
        """Returns the `Constants` of `cpu_inputs`. Under a basis, their order leaves B and C as they are."""
        g = self.geometry
        order = torch.arange(g.groups * g.state_size).view(g.groups, -1)
        if variant.tables is not None and not variant.tables.is_floating_point():
            order = order[:, :1] + variant.tables[self.index]
        return self.dt_bias, -self.A_log.exp(), self.D, torch.tensor(self._limits), order

    def _own_inputs(self, xBC: Tensor, dt: Tensor, variant: Variant) -> tuple[Inputs, Callable[[Tensor], Tensor]]:
        """Is `_inputs` in Recall's own order of sums."""
        u, decay, B, C, skip = cpu_inputs.scan_inputs(xBC, dt.contiguous(), self.constants(variant), self.sizes)
        if variant.has_matrices:
            B, C = variant.arrange(self.index, B, C, ordered)
        return (u, decay, B, C), lambda y: y + _ending(skip, y.shape[1])

    def forward(
        self, v: Tensor, variant: Variant, past: LayerCache, mask: Tensor | None, last: int | None = None
    ) -> LayerOutput:
        """With `last`, the output is of so many tokens, unless the scan overflows: all then show which sequence did."""
        state = past.state
        ops: rowwise.Operations = rowwise
        if self.own_sums and ordered.takes(v):
            ops = ordered
        else:
            v = v.to(self.in_proj.weight.dtype)
        z, xBC, dt = self._project(v, variant, ops, last)
        home = past.history.device  # of the cache and the variant, where the scan runs; the weights may be elsewhere
        if mask is not None:  # leading padding leaves the history and the state at zero, and takes no position
            xBC = xBC * mask[..., None]
            state = state.after(-(~mask).sum(1).to(home))

        xBC, history = convolve(xBC, past.history.to(v.device), self.conv1d.weight[:, 0].T, self.conv1d.bias)
        (u, decay, B, C), add_skip = (self._own_inputs if ops is ordered else self._inputs)(xBC.to(home), dt, variant)
        if mask is not None:
            real = mask.to(home)[..., None]
            u = u * real[..., None]
            decay = decay.where(real, 1.0)

        if past.in_place:
            y, state, finite = step_in_place("mamba2", (u, decay, B, C), state)
        else:
            y, state, finite = unchecked_scan(u, decay, B, C, state, way=PromptPass(variant.prompt_piece))
        if last is not None and not finite:
            return self.forward(v, variant, past, mask)
        trace = Mamba2Trace(u, decay, B, C, y)
        y = add_skip(_ending(y, last)).to(v.dtype)
        gate_logits = None
        if variant.adapter is not None:
            y, gate_logits = variant.adapter.layer(self.index)(y, v.to(home), ops)
        y = self.norm(y.flatten(2).to(v.device), gate=z).to(v.dtype)
        out = ops.linear(y, self.out_proj.weight, self.out_proj.bias)
        if variant.lora is not None:
            out = out + variant.lora(self.index, "out_proj", y)
        return LayerOutput(out, LayerCache(history.to(home), state), finite, gate_logits, trace)


class Block(nn.Module):
    def __init__(self, geometry: Geometry, index: int, own_sums: bool = False) -> None:
        super().__init__()
        self.norm = Norm(geometry.d_model, geometry.eps)
        self.mixer = Mixer(geometry, index, own_sums)

    def forward(
        self, residual: Tensor, variant: Variant, past: LayerCache, mask: Tensor | None, last: int | None = None
    ) -> LayerOutput:
        mixed = self.mixer(self.norm(residual), variant, past, mask, last)
        return mixed._replace(out=_ending(residual, mixed.out.shape[1]) + mixed.out)


class Backbone(nn.Module):
    def __init__(self, geometry: Geometry, own_sums: bool) -> None:
        super().__init__()
        self.embeddings = nn.Embedding(geometry.vocabulary, geometry.d_model)
        self.layers = nn.ModuleList(Block(geometry, index, own_sums) for index in range(geometry.layers))
        self.norm_f = Norm(geometry.d_model, geometry.eps)

    @property
    def blocks(self) -> list[Block]:
        return cast("list[Block]", list(self.layers))
